"""A base for values that a LangChain tool may return as they are.

A tool turns its result into text, unless that is an instance of LangChain's `ToolOutputMixin`. To
inherit from that class would mean importing LangChain, which is slow and optional, and a program
may well import it after Towpath. But `isinstance` also accepts an object's `__class__`. So once
LangChain is loaded, such a value reports a subclass that has the mixin, as a proxy does. Its real
type never changes.
"""

from functools import cache
from typing import Any

from towpath.common.imports import if_imported


class ToolOutput:
    """Makes `isinstance(value, ToolOutputMixin)` true, whenever LangChain comes to be imported."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        mixin = if_imported("langchain_core.messages.tool", "ToolOutputMixin")
        cls: type = type(self)
        return cls if mixin is None or issubclass(cls, mixin) else _with_mixin(cls, mixin)

    def __reduce__(self) -> tuple[Any, ...]:
        # The default form is refused by pickle if `__class__` is not the real type.
        return object.__new__, (type(self),), vars(self)


@cache
def _with_mixin(cls: type, mixin: type) -> type:
    def make_real(_: type, *args: Any, **kwargs: Any) -> Any:
        return cls(*args, **kwargs)  # `dataclasses.replace`, for one, calls `__class__`.

    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return type(cls.__name__, (cls, mixin), {"__new__": make_real, **names})
