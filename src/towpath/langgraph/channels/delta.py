"""As `langgraph.channels.delta`."""

from towpath.core.channels import DeltaChannel

__all__ = ["DeltaChannel"]
