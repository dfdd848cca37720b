"""As `langgraph.channels.any_value`."""

from towpath.core.channels import AnyValue

__all__ = ["AnyValue"]
