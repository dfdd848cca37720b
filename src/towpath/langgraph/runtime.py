"""As `langgraph.runtime`."""

from towpath.runtime.options import RunControl, ServerInfo
from towpath.runtime.tasks.api import ExecutionInfo, Runtime, get_runtime

__all__ = ["ExecutionInfo", "RunControl", "Runtime", "ServerInfo", "get_runtime"]
