"""As `langgraph.channels.untracked_value`."""

from towpath.core.superstep.channels import UntrackedValue

__all__ = ["UntrackedValue"]
