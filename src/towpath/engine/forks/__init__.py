"""Making a new run from an earlier point of another."""
