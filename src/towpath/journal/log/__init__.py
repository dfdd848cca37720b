"""A thread's append-only log of events: how it is packed, written and read back."""
