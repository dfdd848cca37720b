"""A graph's nodes and routers, and what an attempt at one does."""
