"""As `langgraph.channels.untracked_value`."""

from towpath.core.channels import UntrackedValue

__all__ = ["UntrackedValue"]
