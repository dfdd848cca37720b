"""Metrics and spans. Nothing here is imported until one of them is turned on."""
