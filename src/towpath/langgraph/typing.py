"""As `langgraph.typing`."""

from towpath.core.typevars import ContextT, InputT, OutputT, StateT

__all__ = ["ContextT", "InputT", "OutputT", "StateT"]
