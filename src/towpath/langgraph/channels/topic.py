"""As `langgraph.channels.topic`."""

from towpath.core.superstep.channels import Topic

__all__ = ["Topic"]
