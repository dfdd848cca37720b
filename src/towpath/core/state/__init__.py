"""Folds of stored events, each of which answers one kind of question about a run."""
