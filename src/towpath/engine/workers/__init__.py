"""Workers, which find the runs that are due and carry them on."""
