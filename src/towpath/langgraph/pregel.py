"""As `langgraph.pregel`, for annotations and `isinstance`. One cannot be built by hand."""

from towpath.graph.compiled import CompiledStateGraph

Pregel = CompiledStateGraph

__all__ = ["Pregel"]


def __getattr__(name: str) -> object:
    if name.startswith("__"):
        raise AttributeError(name)
    raise ImportError(
        f"Towpath has no {name}: it runs neither hand-built Pregel programs nor remote graphs. "
        "Build the flow with StateGraph or @entrypoint."
    )
