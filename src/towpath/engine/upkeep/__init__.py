"""Looking after a journal: pruning it, verifying it, and moving runs in and out."""
