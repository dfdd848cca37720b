"""One attempt at one task: its options, what it may ask of its run, and how it ends."""
