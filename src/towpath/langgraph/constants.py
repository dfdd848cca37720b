"""As `langgraph.constants`."""

from towpath.core.commands import END, INTERRUPT, START, Interrupt, Send
from towpath.execution.task_config import TAG_HIDDEN, TAG_NOSTREAM

__all__ = ["END", "INTERRUPT", "START", "TAG_HIDDEN", "TAG_NOSTREAM", "Interrupt", "Send"]
