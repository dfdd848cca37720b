"""As `langgraph.channels.ephemeral_value`."""

from towpath.core.channels import EphemeralValue

__all__ = ["EphemeralValue"]
