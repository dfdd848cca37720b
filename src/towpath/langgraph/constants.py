"""As `langgraph.constants`."""

from towpath.core.commands import END, START
from towpath.execution.task_config import TAG_HIDDEN, TAG_NOSTREAM

__all__ = ["END", "START", "TAG_HIDDEN", "TAG_NOSTREAM"]
