"""The process that Towpath runs in: its clock, threads, signal handlers and packages."""
