"""The plan and the start rule of a state graph, in which tasks run in steps."""
