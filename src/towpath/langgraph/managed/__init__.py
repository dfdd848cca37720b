"""As `langgraph.managed`."""

from towpath.graph.managed import IsLastStep, RemainingSteps

__all__ = ["IsLastStep", "RemainingSteps"]
