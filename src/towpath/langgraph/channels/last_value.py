"""As `langgraph.channels.last_value`."""

from towpath.core.channels import LastValue

__all__ = ["LastValue"]
