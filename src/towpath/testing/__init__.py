"""Helpers for testing your own flows."""

from towpath.testing.clock import Clock
from towpath.testing.crashes import CrashReport, CrashTrial, crash_at_every_write

__all__ = ["Clock", "CrashReport", "CrashTrial", "crash_at_every_write"]
