"""As `langgraph.channels.binop`."""

from towpath.core.superstep.channels import BinaryOperatorAggregate

__all__ = ["BinaryOperatorAggregate"]
