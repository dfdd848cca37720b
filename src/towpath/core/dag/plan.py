"""The plan of a DAG."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Protocol

from towpath.common.text import did_you_mean, listing
from towpath.core.dag.priority import Cost, costs_of, ranks_of
from towpath.core.dag.rule import DagRule
from towpath.core.errors import InvalidInputError
from towpath.core.inputs.types import InputType, misfit_in
from towpath.core.machine import Machine
from towpath.core.plan import DEFAULT_CONCURRENCY, Input, Node, Plan
from towpath.core.policies.limits import Limits
from towpath.core.superstep.commands import Command
from towpath.core.values import loaded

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


class ConvertedInput(dict[str, Any]):
    """An input that a schema has converted, with its defaults filled in.

    A default may differ each time, as a new id does. So it keeps what the caller has `given`,
    which tells whether two calls are the same.
    """

    def __init__(self, values: Mapping[str, Any], given: Mapping[str, Any]) -> None:
        super().__init__(values)
        self.given = dict(given)


class InputConverter(Protocol):
    """What a plan needs of its `input_schema`. The methods raise for a value that is refused."""

    takes_any_key: bool

    def is_instance(self, input: Any) -> bool: ...

    def convert(self, input: Any) -> ConvertedInput: ...

    def check_some(self, values: Mapping[str, Any]) -> None: ...

    def convert_update(
        self, old: Mapping[str, Any], update: Mapping[str, Any]
    ) -> dict[str, Any]: ...


@dataclass(eq=False, kw_only=True)
class DagPlan(Plan):
    rule_name = "dag"

    nodes: dict[str, DagNode]
    order: list[str]
    # What the tasks ask for. With no schema, those are the inputs.
    taken: Mapping[str, Input] = field(default_factory=dict)
    schema: InputConverter | None = None
    warn: Callable[[str], None] | None = None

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

    def may_queue(self, slots: int) -> bool:
        return len(self.nodes) > 1 and self.most_at_once > slots

    def ranks(self, learned: Mapping[str, Cost], slots: int) -> dict[str, float]:
        costs = costs_of(self.order, learned, self.estimates)
        spans = {name: costs[name].span(slots) if costs else 1.0 for name in self.order}
        return ranks_of({name: self.nodes[name].upstream for name in self.order}, spans)

    def shape(self) -> dict[str, Any]:
        shape: dict[str, Any] = {
            "tasks": {name: list(self.nodes[name].upstream) for name in self.order},
            "inputs": list(self.inputs),
            **self.input_shape,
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
            "has_schema": self.schema is not None,
            "slots": self.max_concurrency != DEFAULT_CONCURRENCY and self.max_concurrency,
            "reads": {name: node.inputs for name, node in nodes if node.inputs},
        }
        return shape | {key: found for key, found in rare.items() if found}

    def check_input(self, input: Any) -> dict[str, Any]:
        values = self.accept_input(input)
        self._warn_of_misfits(values)
        return values

    def accept_input(self, input: Any) -> dict[str, Any]:
        """Do as `check_input` does, without its warnings, for a caller that only checks early."""
        input, schema = {} if input is None else input, self.schema
        if schema is None or not schema.is_instance(input):
            self._check_keys(input)
        values = dict(input) if schema is None else schema.convert(input)
        if missing := self.missing_inputs(values):
            (key, task), *others = missing.items()
            also = f" Also missing: {listing(dict(others))}." if others else ""
            raise InvalidInputError(
                f"The input {key!r} is missing, and task {task!r} needs it. "
                f"{self._how_to_supply(key, task)}{also}"
            )
        self._check_for_inner_flows(values)
        return values

    def check_update(self, old: Mapping[str, Any], update: Mapping[str, Any]) -> dict[str, Any]:
        """Return what a fork's update changes in the input `old`, whose values may be stored."""
        if self.schema is not None:
            kept = {key: loaded(it) for key, it in old.items() if key not in update}
            update = self.schema.convert_update(kept, update)
        self._check_for_inner_flows(update)
        self._warn_of_misfits(update)
        return dict(update)

    def missing_inputs(self, given: Mapping[str, Any]) -> dict[str, str]:
        """Return the inputs that are needed and not given, each with a task that needs it."""
        needs = ((key, spec.needed_by) for key, spec in self.taken.items())
        return {key: task for key, task in needs if task is not None and key not in given}

    def _check_keys(self, input: Any) -> None:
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
            if key not in self.input_type.fields and not (
                self.schema and self.schema.takes_any_key
            ):
                raise InvalidInputError(
                    f"{self.name!r} has no input {key!r}.{did_you_mean(key, self.inputs)} "
                    + self._accepted()
                )

    @cached_property
    def _annotated(self) -> list[tuple[str, InputType]]:
        """Return each input once for each way in which the tasks annotate it."""
        return [(key, it) for key, spec in self.taken.items() for it in spec.types]

    def _warn_of_misfits(self, values: Mapping[str, Any]) -> None:
        for key, wanted in self._annotated:
            if self.warn and key in values and (misfit := misfit_in(values[key], wanted, (key,))):
                self.warn(
                    f"{misfit} {self.name!r} gets it as it is. "
                    + (
                        "To have inputs converted or refused, give the DAG an input_schema."
                        if self.schema is None
                        else "Make the task's annotation agree with the input_schema."
                    )
                )

    @cached_property
    def _inner_with_schemas(self) -> list[tuple["DagPlan", tuple[str, ...]]]:
        """Return the nested DAGs that have or hold a schema, each with the inputs that it gets."""
        inner = dict.fromkeys((it.inner(), it.inputs) for it in self.nodes.values() if it.inner)
        return [
            (plan, keys)
            for plan, keys in inner
            if isinstance(plan, DagPlan) and (plan.schema or plan._inner_with_schemas)
        ]

    def _check_for_inner_flows(self, values: Mapping[str, Any]) -> None:
        """Refuse now what a nested flow would refuse only after other tasks have run."""
        for inner, keys in self._inner_with_schemas:
            passed = {key: values[key] for key in keys if key in values}
            if inner.schema is None:
                inner._check_for_inner_flows(passed)
            elif passed:
                inner.schema.check_some(passed)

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
