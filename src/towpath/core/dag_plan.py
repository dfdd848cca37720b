"""The plan of a DAG."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from towpath.core.commands import Command
from towpath.core.dag_rule import DagRule
from towpath.core.errors import InvalidInputError
from towpath.core.forecast import Cost, costs_of, ranks_of
from towpath.core.limits import Limits
from towpath.core.machine import Machine
from towpath.core.names import did_you_mean, listing
from towpath.core.plan import DEFAULT_CONCURRENCY, Node, Plan

Join = Literal["all", "any", "always"] | int | None


@dataclass(eq=False, kw_only=True, slots=True)
class DagNode(Node):
    depends_on: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()  # Those of the run's that it takes.
    after: tuple[str, ...] = ()
    when: Callable[[Sequence[Any], Mapping[str, Any]], object] | None = None
    join: Join = None
    optional: bool = False
    for_each: str | None = None
    estimate: float | None = None
    upstream: tuple[str, ...] = field(init=False)
    racers: frozenset[str] = field(init=False)
    quorum: int = field(init=False)
    downstream: list["DagNode"] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.upstream = tuple(dict.fromkeys(self.depends_on + self.after))
        self.is_cleanup = self.join == "always"
        self.quorum = 1 if self.join == "any" else self.join if isinstance(self.join, int) else 0
        self.racers = frozenset(self.depends_on or self.after) if self.quorum else _NO_RACERS


_NO_RACERS: frozenset[str] = frozenset()


@dataclass(eq=False, kw_only=True)
class DagPlan(Plan):
    rule_name = "dag"

    nodes: dict[str, DagNode]
    order: list[str]

    def __post_init__(self) -> None:
        for node in self.nodes.values():
            for name in node.upstream:
                self.nodes[name].downstream.append(node)

    def rule(self, machine: Machine) -> DagRule:
        return DagRule(self, machine)

    @cached_property
    def estimates(self) -> dict[str, float]:
        return {name: it.estimate for name, it in self.nodes.items() if it.estimate is not None}

    @cached_property
    def most_at_once(self) -> float:
        """A bound on the tasks that can be ready together. Those of one chain never are."""
        if self.has_pools or any(node.for_each for node in self.nodes.values()):
            return math.inf
        depths: dict[str, int] = {}
        for name in self.order:
            depths[name] = 1 + max((depths[it] for it in self.nodes[name].upstream), default=0)
        return len(depths) - max(depths.values(), default=0) + 1

    def ranks(self, learned: Mapping[str, Cost], slots: int) -> dict[str, float]:
        costs = costs_of(self.order, learned, self.estimates)
        spans = {name: costs[name].span(slots) if costs else 1.0 for name in self.order}
        return ranks_of({name: self.nodes[name].upstream for name in self.order}, spans)

    def shape(self) -> dict[str, Any]:
        shape: dict[str, Any] = {
            "tasks": {name: list(self.nodes[name].upstream) for name in self.order},
            "inputs": list(self.inputs),
            "types": self.input_types(),
        }
        if self.cleans_up:
            shape["cleans_up"] = True
        nodes = self.nodes.items()
        rare = {
            "conditional": [name for name, node in nodes if node.when is not None],
            "for_each": {name: node.for_each for name, node in nodes if node.for_each},
            "awaits": {
                name: node.upstream[len({*node.depends_on}) :] for name, node in nodes if node.after
            },
            "estimates": self.estimates,
            "slots": self.max_concurrency != DEFAULT_CONCURRENCY and self.max_concurrency,
            "reads": {name: node.inputs for name, node in nodes if node.inputs},
        }
        return shape | {key: found for key, found in rare.items() if found}

    def check_input(self, input: Any) -> dict[str, Any]:
        if input is None:
            input = {}
        if isinstance(input, Command):
            raise InvalidInputError(
                "A DAG takes no Command. To answer its questions, run it with an Engine, and call "
                "run.answer(...).resume()."
            )
        if not isinstance(input, Mapping):
            raise InvalidInputError(
                f"The input of {self.name!r} must be a dict of names and values, "
                f"not {type(input).__name__}. {self._accepted()}"
            )
        for key in input:
            if key not in self.inputs:
                raise InvalidInputError(
                    f"{self.name!r} has no input {key!r}.{did_you_mean(key, self.inputs)} "
                    + self._accepted()
                )
        if missing := self.missing_inputs(input):
            (key, task), *others = missing.items()
            also = f" Also missing: {listing(dict(others))}." if others else ""
            raise InvalidInputError(
                f"The input {key!r} is missing, and task {task!r} needs it. "
                f"{self._how_to_supply(key, task)}{also}"
            )
        return dict(input)

    def missing_inputs(self, given: Mapping[str, Any]) -> dict[str, str]:
        """Each with a task that needs it."""
        needs = ((key, spec.needed_by) for key, spec in self.inputs.items())
        return {key: task for key, task in needs if task is not None and key not in given}

    def _accepted(self) -> str:
        return f"It takes {listing(self.inputs) or 'no input'}."

    def _how_to_supply(self, key: str, task: str) -> str:
        if key in self.nodes and key != task:
            return f"For the result of the task of that name, add depends_on=[{key!r}]."
        others = (name for name in self.nodes if name != task)
        close = did_you_mean(key, others).replace("mean", "mean the task", 1)
        return f"Pass it, or give the parameter a default.{close}"


def plan_of_one(node: DagNode, limits: Limits) -> DagPlan:
    return DagPlan(
        name=node.title,
        nodes={node.name: node},
        order=[node.name],
        version=None,
        inputs={},
        limits=limits,
    )
