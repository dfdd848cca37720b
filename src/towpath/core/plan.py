"""What both builders compile to: named nodes, and the start rule that orders them."""

from __future__ import annotations

import builtins
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from towpath.core.inputs.types import ANY, InputType, as_data, record_of
from towpath.core.policies.budget import Budget
from towpath.core.policies.error_edges import ErrorEdge, targets_on_cancel
from towpath.core.policies.limits import Limits
from towpath.core.policies.retry import RetryPolicy
from towpath.core.policies.timeout import Timeout, TimeoutPolicy, in_seconds

if TYPE_CHECKING:
    from towpath.core.dag.priority import Cost
    from towpath.core.machine import Machine
    from towpath.core.rule import StartRule

DEFAULT_CONCURRENCY = 32
DAG_NAME, GRAPH_NAME, AGENT_NAME = DEFAULT_NAMES = "dag", "LangGraph", "agent"


FALLBACK, HANDLER = "fallback", "error_handler"


class Guards(NamedTuple):
    """What a driver sees to around an attempt, which therefore never runs on its own thread."""

    timeout: TimeoutPolicy | None = None
    breaker: Any = None
    pool: Any = None


@dataclass(eq=False, kw_only=True, slots=True)
class Node:
    """One named piece of work. The core never calls it; a driver does, with an attempt.

    A sync node has `run`, an async one has `arun`, and a nested flow or a runnable has both.
    """

    name: str
    run: Callable[[Any], Any] | None = None
    arun: Callable[[Any], Awaitable[Any]] | None = None
    retry: tuple[RetryPolicy, ...] = ()
    guards: Guards | None = None
    stand_ins: tuple[Node, ...] = ()  # Those that take over, in turn, when it gives up.
    role: str = ""  # Of a stand-in: FALLBACK or HANDLER.
    error_edges: tuple[ErrorEdge, ...] = ()
    is_pure: bool = False
    is_cleanup: bool = False  # A cancel does not stop it, and nor does a spent budget.
    inner: Callable[[], Plan] | None = None  # If it is a flow.
    trace_policy: Any = None
    alias: str = ""  # What streams call it, if not by its name.
    metadata: Mapping[str, Any] = field(default_factory=dict)
    triggers: tuple[str, ...] = ()

    @property
    def title(self) -> str:
        return self.alias or self.name

    @property
    def is_flow(self) -> bool:
        return self.inner is not None

    @property
    def winds_down(self) -> bool:
        """It is a flow with cleaning up of its own to do, so a cancel lets it end by itself."""
        return self.inner is not None and self.inner().cleans_up


class Input(NamedTuple):
    """A key that a flow accepts.

    `scalar_type` is what a command line or a server converts its value to, even with no schema.
    """

    needed_by: str | None = None
    scalar_type: builtins.type | None = None
    default: str = ""  # For a form to show, if it is a number, a boolean or text.
    types: tuple[InputType, ...] = ()  # Tasks that share an input may annotate it differently.

    @property
    def type(self) -> InputType:
        return self.types[0] if self.types else ANY


@dataclass(eq=False, kw_only=True)
class Plan(ABC):
    rule_name: ClassVar[str]

    name: str
    nodes: Mapping[str, Node]
    version: str | None
    inputs: Mapping[str, Input]
    limits: Limits
    max_concurrency: int = DEFAULT_CONCURRENCY
    budget: Budget | None = None
    succeeded_when: Callable[[Any], object] | None = None
    whole_input: InputType | None = None  # If one annotation stands for the input as a whole.

    @cached_property
    def input_type(self) -> InputType:
        """Return the type of the input as a whole, which is usually a record of `inputs`."""
        return self.whole_input or record_of({key: it.type for key, it in self.inputs.items()})

    @cached_property
    def input_shape(self) -> dict[str, Any]:
        """Return what the shape says of the inputs' types, for a reader that has not the code."""
        annotations = {
            key: as_data(it.type)
            for key, it in self.inputs.items()
            if it.type.is_converted or not (it.type.kind == "any" or it.scalar_type)
        }
        return {"types": self.input_types()} | ({"annotations": annotations} if annotations else {})

    @cached_property
    def places(self) -> dict[str, int]:
        """Of the nodes, in the order in which they were added."""
        return {name: place for place, name in enumerate(self.nodes)}

    @cached_property
    def has_pools(self) -> bool:
        return any(node.guards and node.guards.pool for node in self.nodes.values())

    @cached_property
    def cleans_up(self) -> bool:
        """Whether any of its code has to run when it is cancelled."""
        return any(
            node.is_cleanup or node.winds_down or targets_on_cancel(node.error_edges)
            for node in self.nodes.values()
        )

    @abstractmethod
    def rule(self, machine: Machine) -> StartRule:
        """A new start rule for one run of this plan."""

    @abstractmethod
    def shape(self) -> dict[str, Any]:
        """The plan as plain data, which lets a reader list and draw it without the code."""

    def may_queue(self, slots: int) -> bool:
        """Return whether ready tasks may have to queue for these slots, and so need ranks."""
        return False

    def ranks(self, learned: Mapping[str, Cost], slots: int) -> dict[str, float]:
        """Return each node's priority, given what its tasks have cost in earlier runs."""
        return dict.fromkeys(self.nodes, 0.0)

    def input_types(self) -> dict[str, str]:
        """By name, for a command line that has the shape and not the code."""
        return {key: it.scalar_type.__name__ for key, it in self.inputs.items() if it.scalar_type}

    def input_from(self, named: dict[str, Any]) -> Any:
        """What a caller passes, from values that are named as in `inputs`."""
        return named

    @abstractmethod
    def check_input(self, input: Any) -> dict[str, Any]:
        """The input as the rule takes it. Raises, before anything has run, if it does not fit."""


def names_in(shape: Mapping[str, Any]) -> list[str]:
    """Of the tasks or nodes of either kind of plan."""
    return list(shape.get("tasks") or shape.get("edges", ()))


def timed(timeout: Timeout) -> Guards | None:
    """Return the guards of a node that has at most a time-out."""
    policy = None if timeout is None else in_seconds(timeout)
    return None if policy is None else Guards(policy)
