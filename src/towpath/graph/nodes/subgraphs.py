"""A flow that is used as a node. It takes the keys that it knows, and gives back the state's."""

import operator
from collections.abc import Collection
from typing import Any

from towpath.core.superstep.plan import SuperstepPlan
from towpath.core.values import differs
from towpath.flow import Flow, arun_nested, run_nested
from towpath.graph.state.updates import pairs_of
from towpath.runtime.tasks.attempt import Attempt, running_attempt
from towpath.system.diagnostics import warn


class FlowCall:
    """The function of a node that is a flow, which it runs nested in the node's task."""

    def __init__(self, inner: Flow, outer: SuperstepPlan, writes: Collection[str] | None) -> None:
        self._writes = writes
        self._inner = inner
        self._outer = outer

    def call(self, state: Any) -> Any:
        attempt = running_attempt("A node")
        return self._update(run_nested(self._inner, self._input(state), attempt), attempt)

    async def acall(self, state: Any) -> Any:
        attempt = running_attempt("A node")
        return self._update(await arun_nested(self._inner, self._input(state), attempt), attempt)

    def _input(self, state: Any) -> Any:
        plan = self._inner._plan
        if plan.takes_state:
            return state
        return {key: value for key, value in pairs_of(state, plan.inputs) if key in plan.inputs}

    def _update(self, result: Any, attempt: Attempt) -> Any:
        """Return the part of the inner flow's result that is written to the outer graph's state."""
        outer = self._outer
        if not isinstance(result, dict) or outer.sole_key is not None:
            return result
        update = {key: value for key, value in result.items() if key in outer.channels}
        state = attempt.task.input.state
        for key in update.keys() - self._writes if self._writes is not None else ():
            if key in state and not differs(update[key], state[key]):
                del update[key]  # Giving a key back as it was breaks no contract.
        for key, value in update.items():
            if outer.reducers.get(key) is operator.add and _starts_with(value, state.get(key)):
                warn(
                    f"The subgraph {attempt.path!r} returns {key!r} with the items that it was "
                    "given, and operator.add appends them a second time. Give it an output_schema "
                    "without that key, a key of its own, or a reducer that skips known items."
                )
        return update


def _starts_with(new: Any, old: Any) -> bool:
    """Return whether both are lists, and the new one begins with all the items of the old."""
    if not (isinstance(new, list) and isinstance(old, list) and 0 < len(old) <= len(new)):
        return False
    return not differs(new[: len(old)], old)
