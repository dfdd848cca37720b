"""As `langgraph.runtime`."""

from towpath.execution.call import RunControl
from towpath.execution.runtime import ExecutionInfo, Runtime, get_runtime

__all__ = ["ExecutionInfo", "RunControl", "Runtime", "get_runtime"]
