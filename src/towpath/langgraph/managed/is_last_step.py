"""As `langgraph.managed.is_last_step`."""

from towpath.graph.managed import IsLastStep, RemainingSteps

__all__ = ["IsLastStep", "RemainingSteps"]
