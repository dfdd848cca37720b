"""Pure helpers that any layer may use. They know nothing of flows or runs."""
