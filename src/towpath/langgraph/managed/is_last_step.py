"""As `langgraph.managed.is_last_step`."""

from towpath.graph.state.managed import IsLastStep, RemainingSteps

__all__ = ["IsLastStep", "RemainingSteps"]
