"""Plans, statuses, events and the machine: the standard library alone, with no I/O and no clock."""
