"""Threads as conversations: their messages, their branches, and sending the next message."""
