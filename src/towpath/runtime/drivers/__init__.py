"""The loops that obey a machine, on the caller's thread or on an event loop."""
