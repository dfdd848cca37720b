"""A state graph's values in the journal, which are stored as changes between checkpoints."""
