"""The data that outlives a thread: the long-term store, and the node cache."""
