"""A graph's state: its schema, how nodes see it, and how their results update it."""
