"""What libraries import from LangGraph beyond its public API, and so find only through the alias.

None of this is part of Towpath's public API. The import hook is in `langgraph/_alias.py`.
"""

from towpath.common.imports import if_imported

ORIGIN = "towpath"
"""What the specs of the alias's modules give as their origin."""


def is_in_use() -> bool:
    """Return whether the program has imported `langgraph`, and was given the alias."""
    return getattr(if_imported("langgraph", "__spec__"), "origin", None) == ORIGIN
