"""Schedules, which make runs at the times of a cron line or at an interval."""
