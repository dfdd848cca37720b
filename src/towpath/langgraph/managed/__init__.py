"""As `langgraph.managed`."""

from towpath.graph.state.managed import IsLastStep, RemainingSteps

__all__ = ["IsLastStep", "RemainingSteps"]
