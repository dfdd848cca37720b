"""Side effects: calls that are recorded before and after, so that none repeats silently."""
