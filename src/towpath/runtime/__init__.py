"""Running a flow: the runtime obeys the core's machine, calls the tasks and records events."""
