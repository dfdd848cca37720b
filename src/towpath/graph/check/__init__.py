"""The checks that find faults in a flow's wiring before it runs, for `towpath check`."""
