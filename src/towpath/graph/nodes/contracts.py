"""A node's contract: the keys in its `reads` and `writes`, which are enforced at each attempt."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from operator import is_
from typing import Any, NamedTuple

from towpath.common.text import listing
from towpath.core.superstep.commands import Command, Send
from towpath.runtime.tasks.attempt import Attempt

Check = Callable[[object], None]
"""A function that raises if the node may not read the key that it is given."""


class Contract(NamedTuple):
    """The keys that a node may read and may write. None allows every key."""

    reads: Collection[str] | None
    writes: Collection[str] | None
    is_flow: bool  # A subgraph looks for every key that it knows, so it is not watched.

    def shown(self, state: Any, keys: Collection[str], attempt: Attempt) -> Any:
        """Return the state behind a guard that fails the attempt if it reads an undeclared key."""
        if (reads := self.reads) is None:
            return state

        def check(key: object) -> None:
            if key in keys and key not in reads:
                raise attempt.breach(
                    f"has read {key!r}, and its contract allows {listing(reads) or 'no key'}. "
                    "Add the key to reads=[...]."
                )

        if isinstance(state, dict):
            allowed = {key: value for key, value in state.items() if key in reads}
            return allowed if self.is_flow else _GuardedDict(allowed, check)
        if self.is_flow:
            return {key: getattr(state, key) for key in reads if hasattr(state, key)}
        return _GuardedObject(state, check)

    def check_writes(self, written: Collection[str], attempt: Attempt) -> None:
        """Fail the attempt if it has written a key that it does not declare."""
        if self.writes is not None and (extra := [it for it in written if it not in self.writes]):
            raise attempt.breach(
                f"has written {listing(extra)}, and its contract allows "
                f"{listing(self.writes) or 'no key'}. Add that to writes=[...], or leave it out."
            )


class _GuardedDict(dict[str, Any]):
    """A dict of the keys that a node may read, which raises when it is asked for another."""

    def __init__(self, values: Mapping[str, Any], check: Check) -> None:
        super().__init__(values)
        self._check = check

    def __missing__(self, key: str) -> Any:
        self._check(key)
        raise KeyError(key)

    def __contains__(self, key: object) -> bool:
        self._check(key)
        return super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._check(key)
        return super().get(key, default)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class _GuardedObject:
    """A proxy that checks each read of a dataclass or a model. Its methods are not watched."""

    _state: Any
    _check: Check

    def __init__(self, state: Any, check: Check) -> None:
        object.__setattr__(self, "_state", state)
        object.__setattr__(self, "_check", check)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._state)

    def __getattr__(self, name: str) -> Any:
        self._check(name)
        return getattr(self._state, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._state, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._state.__reduce_ex__(protocol)


def unguarded(value: Any, depth: int = 5) -> Any:
    """Return the value with each guard in it replaced by the plain state.

    A node may return, or send on, the very state that it was given. A value that holds no guard
    stays the same object.
    """
    kind = type(value)
    if kind is _GuardedObject or kind is _GuardedDict:
        return dict(value) if kind is _GuardedDict else value._state
    if not depth or kind not in (dict, list, tuple, Send, Command):
        return value
    if kind is Send or kind is Command:
        old = [value.arg] if kind is Send else [value.update, value.goto]
    else:
        old = [*value.values()] if kind is dict else value
    new = [unguarded(part, depth - 1) for part in old]
    if all(map(is_, new, old)):
        return value
    if kind is Send:
        return Send(value.node, new[0], timeout=value.timeout)
    if kind is Command:
        return replace(value, update=new[0], goto=new[1])
    return dict(zip(value, new, strict=True)) if kind is dict else kind(new)
