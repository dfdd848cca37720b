"""A node's or a router's callable, with the parameters that Towpath fills in for it."""

from collections.abc import Callable
from inspect import Parameter
from typing import Any

from towpath.core.step_rule import StepRule
from towpath.execution.attempt import Attempt, current_attempt
from towpath.execution.callables import parameters
from towpath.execution.runtime import Runtime


def _config(attempt: Attempt) -> dict[str, Any]:
    config, rule = attempt.execution.config, attempt.execution.machine.rule
    assert isinstance(rule, StepRule)
    metadata = config["metadata"] | {
        "langgraph_step": rule.step + 1,
        "langgraph_node": attempt.task.node.name,
    }
    if "thread_id" in config["configurable"]:
        metadata["thread_id"] = config["configurable"]["thread_id"]
    return config | {"configurable": dict(config["configurable"]), "metadata": metadata}


_INJECTED: dict[str, Callable[[Attempt], Any]] = {"config": _config, "runtime": Runtime}


def with_injection(function: Callable[..., Any]) -> Callable[[Any], Any]:
    """The function of the state alone. It is the same function if it asks for nothing more."""
    wanted = {
        parameter.name: _INJECTED[parameter.name]
        for parameter in (parameters(function) or [])[1:]
        if parameter.name in _INJECTED and parameter.kind is not Parameter.POSITIONAL_ONLY
    }
    if not wanted:
        return function

    def call(state: Any) -> Any:
        attempt = current_attempt.get()
        assert attempt is not None
        return function(state, **{name: make(attempt) for name, make in wanted.items()})

    return call
