"""The plan and the start rule of a DAG, in which a task waits only for its dependencies."""
