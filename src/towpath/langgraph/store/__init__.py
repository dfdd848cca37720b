"""As `langgraph.store`."""
