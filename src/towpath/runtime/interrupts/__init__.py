"""How a task waits for a person or for a time, and how it gets its answer."""
