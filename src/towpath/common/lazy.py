"""An attribute that is made on first use, and that threads may race for."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class lazy(Generic[T]):
    """Like `functools.cached_property`, but threads that race for it all get the same value.

    It takes no lock, so it cannot deadlock after a fork or inside a finalizer. The losers' values
    are thrown away, so making one must have no side effect.
    """

    def __init__(self, make: Callable[[Any], T]) -> None:
        self._make = make
        self.__doc__ = make.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        value: T = vars(instance).setdefault(self._make.__name__, self._make(instance))
        return value
