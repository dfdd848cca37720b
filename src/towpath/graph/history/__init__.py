"""A graph's threads in LangGraph's form: savers, snapshots, and edits of the state."""
