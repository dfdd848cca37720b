"""Pictures of flows, made with no network."""
