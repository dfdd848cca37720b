"""As `langgraph.constants`."""

from towpath.compat.metadata import TAG_HIDDEN, TAG_NOSTREAM
from towpath.core.state.questions import INTERRUPT, Interrupt
from towpath.core.superstep.commands import END, START, Send

__all__ = ["END", "INTERRUPT", "START", "TAG_HIDDEN", "TAG_NOSTREAM", "Interrupt", "Send"]
