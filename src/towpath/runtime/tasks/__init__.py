"""One attempt at one task: what it is given, what it may ask of its run, and how it ends."""
