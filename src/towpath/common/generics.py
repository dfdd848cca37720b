"""Type variables with defaults, which Python 3.11 has only for type checkers."""

from types import GenericAlias
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import typing_extensions as extended

    StateT = extended.TypeVar("StateT", default=Any)
    ContextT = extended.TypeVar("ContextT", default=Any)
    InputT = extended.TypeVar("InputT", default=StateT)
    OutputT = extended.TypeVar("OutputT", default=StateT)
    VersionT = extended.TypeVar("VersionT", default=Any)
else:
    VersionT = TypeVar("VersionT")
    StateT, ContextT, InputT, OutputT = map(TypeVar, ("StateT", "ContextT", "InputT", "OutputT"))


class Subscriptable:
    """Put before `Generic`, it lets `Class[A]` leave out the arguments that have defaults."""

    __slots__ = ()
    if not TYPE_CHECKING:
        __class_getitem__ = classmethod(GenericAlias)
