"""The plan of a state graph, and how writes are applied to its state."""

import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from towpath.core.errors import InvalidUpdateError
from towpath.core.machine import Machine
from towpath.core.plan import Node, Plan
from towpath.core.step_rule import START, StepRule
from towpath.core.values import shallow_copy

Reducer = Callable[[Any, Any], Any]

# Reducers known to leave their arguments alone, and the quicker forms that do not.
_IN_PLACE: dict[Any, tuple[type, Reducer]] = {
    operator.add: (list, operator.iadd),
    operator.concat: (list, operator.iconcat),
    operator.or_: (dict, operator.ior),
}


@dataclass(eq=False, kw_only=True, slots=True)
class StepNode(Node):
    edges: tuple[str, ...] = ()  # Sorted, and without END.
    routes: tuple[str, ...] | None = ()  # Where its routers may lead; None for anywhere.


class JoinEdge(NamedTuple):
    target: str
    sources: tuple[str, ...]


@dataclass(eq=False, kw_only=True)
class StepPlan(Plan):
    rule_name = "steps"

    nodes: dict[str, StepNode] = field(default_factory=dict)  # START is one of them.
    joins: tuple[JoinEdge, ...]
    reducers: dict[str, Reducer]
    empties: dict[str, Callable[[], Any]]

    def __post_init__(self) -> None:
        self.joins_from: dict[str, list[JoinEdge]] = {}
        for join in self.joins:
            for source in join.sources:
                self.joins_from.setdefault(source, []).append(join)

    def rule(self, machine: Machine) -> StepRule:
        return StepRule(self, machine)

    def shape(self) -> dict[str, Any]:
        nodes = self.nodes.values()
        return {
            "keys": list(self.inputs),
            "edges": {node.name: list(node.edges) for node in nodes},
            "routes": {n.name: n.routes and list(n.routes) for n in nodes if n.routes != ()},
            "joins": [[join.target, list(join.sources)] for join in self.joins],
        }

    def check_input(self, input: Any) -> dict[str, Any]:
        if not isinstance(input, dict):
            raise InvalidUpdateError(
                f"Expected dict, got {input!r:.80}. A graph's input is a dict of state keys."
            )
        return {key: value for key, value in input.items() if key in self.inputs}

    @property
    def routes_at_start(self) -> bool:
        start = self.nodes[START]
        return start.run is not None or start.arun is not None

    def in_order(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """The state with its keys as the schema lists them, whichever was written first."""
        return {key: state[key] for key in self.inputs if key in state}

    def applied(
        self, state: dict[str, Any], writes: dict[str, Any], copy: Callable[[Any], Any]
    ) -> dict[str, Any]:
        """A new state with one task's writes. `copy` shields the old one from the reducers."""
        new = state | writes
        if self.reducers:
            for key, value in writes.items():
                reducer = self.reducers.get(key)
                if reducer is not None and key in state:
                    old = state[key]
                    shielded = old if reducer is operator.add else copy(old)
                    new[key] = reducer(shielded, value)
        return new if len(new) == len(state) else self.in_order(new)

    def merged(
        self, state: dict[str, Any], tasks: Iterable[tuple[Node, dict[str, Any]]]
    ) -> dict[str, Any]:
        """A new state with the writes of several tasks, in their order."""
        by_key: dict[str, list[tuple[Node, Any]]] = {}
        for node, writes in tasks:
            for key, value in writes.items():
                by_key.setdefault(key, []).append((node, value))
        new = state.copy()
        for key, written in by_key.items():
            values = [value for _, value in written]
            if key in self.reducers:
                first = state[key] if key in state else values.pop(0)
                new[key] = _reduce(self.reducers[key], shallow_copy(first), values)
            elif len(values) == 1:
                new[key] = values[0]
            else:
                raise InvalidUpdateError(
                    f"At key {key!r}: Can receive only one value per step. It was written by "
                    f"{written[0][0].name!r} and by {written[1][0].name!r}. Use an Annotated key "
                    f"to handle multiple values, as in `{key}: Annotated[list, operator.add]`."
                )
        return self.in_order(new)


def _reduce(reducer: Reducer, value: Any, writes: list[Any]) -> Any:
    for known, (kind, in_place) in _IN_PLACE.items():
        # Making a new list for each of many Sends would take quadratic time.
        if reducer is known and all(type(each) is kind for each in (value, *writes)):
            reducer = in_place
    for write in writes:
        value = reducer(value, write)
    return value
