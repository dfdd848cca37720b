"""Logs, metrics and spans. Each module imports its library, so each is imported only on use."""
