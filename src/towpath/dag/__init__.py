"""The DAG builder."""
