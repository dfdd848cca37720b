"""As `langgraph.checkpoint`."""
