"""A node's `reads` and `writes`, enforced at each attempt."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from operator import is_
from typing import Any, NamedTuple

from towpath.common.text import listing
from towpath.core.superstep.commands import Command, Send
from towpath.runtime.tasks.attempt import Attempt

Check = Callable[[object], None]


class Contract(NamedTuple):
    reads: Collection[str] | None
    writes: Collection[str] | None
    is_flow: bool  # A subgraph looks for every key that it knows, so it is not watched.

    def shown(self, state: Any, keys: Collection[str], attempt: Attempt) -> Any:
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
        if self.writes is not None and (extra := [it for it in written if it not in self.writes]):
            raise attempt.breach(
                f"has written {listing(extra)}, and its contract allows "
                f"{listing(self.writes) or 'no key'}. Add that to writes=[...], or leave it out."
            )


class _GuardedDict(dict[str, Any]):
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
    """Stands for a dataclass or a model. Its methods are not watched."""

    def __init__(self, state: Any, check: Check) -> None:
        vars(self).update(_state=state, _check=check)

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
    """For a node that returns, or sends on, the very state that it was given.

    What holds no guard stays the same object.
    """
    kind = type(value)
    if kind is _GuardedObject or kind is _GuardedDict:
        return dict(value) if kind is _GuardedDict else vars(value)["_state"]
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
