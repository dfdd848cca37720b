"""What the command line and the server both say of runs, as data."""
