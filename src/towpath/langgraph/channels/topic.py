"""As `langgraph.channels.topic`."""

from towpath.core.channels import Topic

__all__ = ["Topic"]
