"""The two ways in which chunks leave a run: to a reader in this process, and to the journal."""
