"""Faults in a flow's wiring that `towpath check` finds before it runs."""
