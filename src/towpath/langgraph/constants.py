"""As `langgraph.constants`."""

from towpath.core.step_rule import END, START

__all__ = ["END", "START"]
