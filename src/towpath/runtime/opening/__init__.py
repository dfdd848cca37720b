"""Opening a run: taking its thread, and bringing a machine to where the journal says it is."""
