"""As `langgraph.channels.delta`."""

from towpath.core.superstep.channels import DeltaChannel

__all__ = ["DeltaChannel"]
