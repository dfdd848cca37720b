"""Where attempts run: on threads, on an event loop, or in a child process."""
