"""As `langgraph.cache`."""
