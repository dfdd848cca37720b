"""Telling a run's progress to the readers of its streams."""
