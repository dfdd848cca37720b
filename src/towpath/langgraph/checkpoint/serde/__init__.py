"""As `langgraph.checkpoint.serde`."""
