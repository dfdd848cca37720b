"""As `langgraph.channels.binop`."""

from towpath.core.channels import BinaryOperatorAggregate

__all__ = ["BinaryOperatorAggregate"]
