"""The plan of a state graph, and how writes are applied to its state."""

import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from towpath.core.errors import InvalidUpdateError
from towpath.core.machine import Machine
from towpath.core.plan import Node, Plan
from towpath.core.superstep.channels import (
    BaseChannel,
    BinaryOperatorAggregate,
    LastValue,
    UntrackedValue,
    as_overwrite,
)
from towpath.core.superstep.commands import END, GOTO_KEY, START, Overwrite, Several
from towpath.core.superstep.joins import JoinEdge
from towpath.core.superstep.rule import SuperstepRule
from towpath.core.values import NOTHING

_MAY_OVERWRITE = (dict, Overwrite)


@dataclass(eq=False, kw_only=True, slots=True)
class SuperstepNode(Node):
    edges: tuple[str, ...] = ()  # Sorted, and without END.
    body: Any = None  # What its `run` and `arun` are methods of.


@dataclass(eq=False, kw_only=True)
class SuperstepPlan(Plan):
    rule_name = "steps"

    nodes: dict[str, SuperstepNode] = field(default_factory=dict)  # `entry` is one of them.
    targets: frozenset[str] = frozenset()  # What a router may choose.
    entry: str = START
    entry_has_work: bool = False  # Else it writes the input as it is, and need not be run.
    joins: tuple[JoinEdge, ...] = ()
    deferred: frozenset[str] = frozenset()
    channels: dict[str, BaseChannel]  # Every key, in the schemas' order.
    empties: dict[str, Callable[[], Any]] = field(default_factory=dict)
    conversations: frozenset[str] = frozenset()  # The keys that hold messages.
    outputs: tuple[str, ...]
    sole_key: str | None = None  # If the state is one value, and is shown without its key.
    read_input: Callable[[Any], dict[str, Any]]
    apply_update: Callable[[Any, dict[str, Any]], None] | None = None  # A fork's, to an execution.
    outline: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.joins_from: dict[str, list[JoinEdge]] = {}
        for join in self.joins:
            for source in join.sources:
                self.joins_from.setdefault(source, []).append(join)
        channels = self.channels.items()
        self.reducers = {
            key: it.operator for key, it in channels if type(it) is BinaryOperatorAggregate
        }
        self.untracked = frozenset(key for key, it in channels if type(it) is UntrackedValue)
        self.lapsing = tuple(key for key, it in channels if it._lapses)
        self.hides_keys = len(self.outputs) < len(self.channels)
        self._is_simple = all(type(it) is LastValue or key in self.reducers for key, it in channels)

    def rule(self, machine: Machine) -> SuperstepRule:
        return SuperstepRule(self, machine)

    def shape(self) -> dict[str, Any]:
        shape = {"keys": list(self.channels), **self.input_shape, **self.outline}
        if self.cleans_up:
            shape["cleans_up"] = True
        if self.reducers:
            shape["reduced"] = list(self.reducers)
        if self.hides_keys:
            shape["outputs"] = list(self.outputs)
        return shape if self.sole_key is None else shape | {"sole_key": self.sole_key}

    def check_input(self, input: Any) -> dict[str, Any]:
        return self.read_input(input)

    @property
    def takes_bare_value(self) -> bool:
        """An entrypoint of a number, a boolean or text, which others give by its name."""
        return self.sole_key == END and bool(self.inputs)

    def input_from(self, named: dict[str, Any]) -> Any:
        return named[next(iter(self.inputs))] if self.takes_bare_value else named

    def only_writes(self, input: Mapping[str, Any]) -> bool:
        """Whether the entry has no code to run for this input."""
        return not self.entry_has_work and GOTO_KEY not in input

    def in_order(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """The state with its keys as the schema lists them, whichever was written first."""
        return {key: state[key] for key in self.channels if key in state}

    def shown(self, state: Mapping[str, Any], keys: str | Iterable[str] | None = None) -> Any:
        """The state as a caller sees it: whole, some of its keys, or the value of one."""
        keys = self.sole_key if keys is None else keys
        if isinstance(keys, str):
            return state.get(keys)
        return state if keys is None else {key: state[key] for key in keys if key in state}

    def applied(
        self, state: dict[str, Any], writes: dict[str, Any], copy: Callable[[Any], Any]
    ) -> dict[str, Any]:
        """A new state with one task's writes. `copy` shields the old one from the reducers."""
        if type(writes) is not dict or not self._is_simple:
            shielded = state | {key: copy(state[key]) for key in writes if key in state}
            return self.merged(shielded, [("one task", writes)])
        new = state | writes
        if self.reducers:
            for key, value in writes.items():
                reducer = self.reducers.get(key)
                if reducer is None:
                    continue
                if type(value) in _MAY_OVERWRITE and (overwrite := as_overwrite(value)):
                    new[key] = overwrite.value
                elif key in state:
                    old = state[key]
                    new[key] = reducer(old if reducer is operator.add else copy(old), value)
        return new if len(new) == len(state) else self.in_order(new)

    def merged(
        self, state: dict[str, Any], tasks: Iterable[tuple[str, Mapping[str, Any]]]
    ) -> dict[str, Any]:
        """A new state with the writes of several named tasks, in their order."""
        by_key: dict[str, tuple[list[str], list[Any]]] = {}
        for name, writes in tasks:
            for key, value in writes.items():
                writers, values = by_key.setdefault(key, ([], []))
                writers.append(name)
                values += value.values if type(value) is Several else (value,)
        new = state.copy()
        for key, (writers, values) in by_key.items():
            channel = self.channels.get(key)
            if channel is None:  # It was stored by a graph that still had the key.
                continue
            if len(values) > 1 and not channel._takes_many:
                raise _conflict(key, writers)
            new[key] = channel._fold(state.get(key, NOTHING), values)
            if new[key] is NOTHING:
                del new[key]
        return self.in_order(new)


def _conflict(key: str, writers: list[str]) -> InvalidUpdateError:
    by = f"by {writers[0]!r} and by {writers[1]!r}" if writers[1:] else "twice by one task"
    return InvalidUpdateError(
        f"At key {key!r}: Can receive only one value per step. Use an Annotated key to handle "
        f"multiple values, as in `{key}: Annotated[list, operator.add]`. It was written {by}."
    )
