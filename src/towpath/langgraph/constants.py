"""As `langgraph.constants`."""

from towpath.core.state.questions import INTERRUPT, Interrupt
from towpath.core.superstep.commands import END, START, Send
from towpath.runtime.task_config import TAG_HIDDEN, TAG_NOSTREAM

__all__ = ["END", "INTERRUPT", "START", "TAG_HIDDEN", "TAG_NOSTREAM", "Interrupt", "Send"]
