"""What an attempt at a graph's node does: call it, check its writes, store them, and route."""

from collections.abc import Awaitable, Callable, Sequence
from inspect import iscoroutine
from typing import Any

from towpath.core.errors import InvalidUpdateError
from towpath.core.names import did_you_mean
from towpath.core.plan import Plan
from towpath.core.step_plan import StepPlan
from towpath.core.step_rule import NO_ARGUMENT, Outcome, Sent
from towpath.core.values import CONTAINERS, Stored, shallow_copy
from towpath.execution.attempt import Attempt, current_attempt
from towpath.execution.callables import finished
from towpath.execution.copies import Lent, lend, warn_of_lost_changes
from towpath.execution.flow import arun_nested, run_nested
from towpath.execution.reports import warn
from towpath.graph.router import Router
from towpath.graph.types import Send


class NodeBody:
    def __init__(
        self,
        plan: StepPlan,
        routers: Sequence[Router],
        call: Callable[[Any], Any],
        acall: Callable[[Any], Awaitable[Any]],
    ) -> None:
        self._plan = plan
        self._keys = frozenset(plan.inputs)
        self._routers = routers
        self._call = call
        self._acall = acall

    def run(self, attempt: Attempt) -> Outcome:
        argument, lent = _argument(attempt)
        update = self._call(argument)
        if type(update) is not dict:
            update = finished(update, attempt)
        writes = self._writes(attempt, update, lent)
        if not self._routers:
            return writes, (), (), None
        state = self._preview(attempt, writes)
        choices = []
        for router in self._routers:
            choice = router.call(lend(state)[0])
            choices.append(choice if type(choice) is str else finished(choice, attempt))
        return self._route(attempt, writes, state, choices)

    async def arun(self, attempt: Attempt) -> Outcome:
        argument, lent = _argument(attempt)
        writes = self._writes(attempt, await self._acall(argument), lent)
        if not self._routers:
            return writes, (), (), None
        state = self._preview(attempt, writes)
        choices = []
        for router in self._routers:
            choice = router.call(lend(state)[0])
            choices.append(await choice if iscoroutine(choice) else choice)
        return self._route(attempt, writes, state, choices)

    def _writes(self, attempt: Attempt, update: Any, lent: Lent) -> dict[str, Any]:
        writes = update
        if type(update) is not dict or not self._keys.issuperset(update):
            writes = self._known_part(attempt, update)
        if lent:
            unwritten = [each for each in lent if each[0] not in writes]
            warn_of_lost_changes(attempt, unwritten, writes.values())
        if (codec := attempt.execution.codec) is not None:
            # Stored at once: a reducer that is run for a router may change what it is given.
            whose = f"that task {attempt.path!r} wrote"
            stored = {
                key: codec.store(it, f"the key {key!r} {whose}") for key, it in writes.items()
            }
            attempt.stored = (stored, (), ())
        return writes  # type: ignore[no-any-return]

    def _known_part(self, attempt: Attempt, update: Any) -> dict[str, Any]:
        if update is None:
            return {}
        if not isinstance(update, dict):
            raise InvalidUpdateError(
                f"Expected dict, got {update!r:.80}. A node returns a dict of the state keys that "
                "it changes, or None."
            )
        for key in update.keys() - self._keys:
            warn(
                f"Node {attempt.path!r} wrote {key!r}, which is not a key of the state, so it is "
                f"dropped.{did_you_mean(key, self._keys) or ' Add it to the schema.'}"
            )
        return {str.__str__(key): value for key, value in update.items() if key in self._keys}

    def _preview(self, attempt: Attempt, writes: dict[str, Any]) -> dict[str, Any]:
        """The state as a router sees it: the step's, with this task's writes alone."""
        state, _, is_alone = attempt.task.input
        if is_alone:
            return self._plan.applied(state, writes, shallow_copy)
        # The reducers will run again at the barrier, so this run of them must leave no trace.
        return self._plan.applied(state, _copy_containers(writes), _copy_containers)

    def _route(
        self, attempt: Attempt, writes: dict[str, Any], state: dict[str, Any], choices: list[Any]
    ) -> Outcome:
        names: list[str] = []
        sends: list[Send] = []
        for router, choice in zip(self._routers, choices):  # noqa: B905 (strict= is slow)
            router.follow(choice, self._plan.nodes, names, sends)
        sent = [self._sent(attempt, send) for send in sends] if sends else ()
        if attempt.stored is not None:
            attempt.stored = (attempt.stored[0], names, [(name, it) for name, _, it in sent])
        return writes, names, sent, state if attempt.task.input[2] else None

    def _sent(self, attempt: Attempt, send: Send) -> Sent:
        stored: Stored | None = None
        if (codec := attempt.execution.codec) is not None:
            stored = codec.store(send.arg, f"the Send from {attempt.path!r} to {send.node!r}")
        return send.node, send.arg, stored


class FlowCall:
    """A flow as a node: it takes the keys that it knows, and gives back those of the state."""

    def __init__(self, inner: Plan, outer: StepPlan) -> None:
        self._inner = inner
        self._outer = outer

    def call(self, state: Any) -> Any:
        return self._update(run_nested(self._inner, self._input(state), _attempt()))

    async def acall(self, state: Any) -> Any:
        return self._update(await arun_nested(self._inner, self._input(state), _attempt()))

    def _input(self, state: Any) -> Any:
        return _only(state, self._inner) if isinstance(state, dict) else state

    def _update(self, result: dict[str, Any] | None) -> dict[str, Any]:
        return _only(result or {}, self._outer)


def _attempt() -> Attempt:
    attempt = current_attempt.get()
    assert attempt is not None
    return attempt


def _only(values: dict[str, Any], plan: Plan) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key in plan.inputs}


def _argument(attempt: Attempt) -> tuple[Any, Lent]:
    state, argument, _ = attempt.task.input
    if argument is NO_ARGUMENT:
        return lend(state)
    return lend(argument) if type(argument) is dict else (shallow_copy(argument), [])


def _copy_containers(value: Any) -> Any:
    """Deep as far as plain containers go. `deepcopy` fails on a lock or a client in the state."""
    if type(value) not in CONTAINERS:
        return value
    if type(value) is dict:
        return {key: _copy_containers(item) for key, item in value.items()}
    return value.copy() if type(value) is set else [_copy_containers(item) for item in value]
