"""As `langgraph.runtime`."""

from towpath.runtime.options import RunControl
from towpath.runtime.tasks.api import ExecutionInfo, Runtime, get_runtime

__all__ = ["ExecutionInfo", "RunControl", "Runtime", "get_runtime"]
