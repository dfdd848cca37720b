"""Many machines: Temporal dispatches runs to workers, and the journal stays the only truth."""
