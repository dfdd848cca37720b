"""`Engine` and `Run`: starting runs by id, and reading them back with none of the user's code."""
