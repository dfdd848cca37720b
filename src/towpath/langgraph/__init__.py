"""LangGraph's module paths: change `from langgraph` to `from towpath.langgraph`, or call `install`.

The modules only re-export. The objects are those that `towpath` itself exports.
"""

from typing import TYPE_CHECKING

from towpath.langgraph._alias import install

__all__ = ["import_threads", "install"]

if TYPE_CHECKING:
    from towpath.importing.threads import import_threads
else:

    def __getattr__(name: str) -> object:
        if name != "import_threads":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from towpath.importing.threads import import_threads

        return import_threads
