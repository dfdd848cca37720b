"""What an attempt at a DAG task does: take its own arguments, call, and store the result."""

from collections.abc import Callable
from typing import Any

from towpath.core.dag.rule import DagInput
from towpath.core.errors import JournalError, UnreadableValueError
from towpath.core.values import CONTAINERS, own_copy
from towpath.dag import iterators
from towpath.dag.binding import Binding, flow_input
from towpath.flow import Flow, arun_nested, run_nested
from towpath.runtime.drivers.maybe_async import finished
from towpath.runtime.tasks.attempt import Attempt
from towpath.system.diagnostics import warn_of_lost_change

_Lengths = list[tuple[str, Any, int]]
"""The containers that an attempt was given: the name of each, itself, and its length then."""


class _Body:
    __slots__ = ("_binding",)

    def __init__(self, binding: Binding) -> None:
        self._binding = binding

    def _arguments(self, attempt: Attempt) -> tuple[list[Any], dict[str, Any]]:
        """With a journal, each is decoded anew: a task sees what it would see after a resume."""
        given: DagInput = attempt.task.input
        results, inputs = given.results, given.inputs
        try:
            own_inputs = {
                name: own_copy(inputs[name]) for name in self._binding.inputs if name in inputs
            }
            if (own_inputs or attempt.task.attempt > 1) and attempt.flow.codec is None:
                named = zip(self._binding.depends_on, results, strict=True)
                iterators.check_arguments(attempt, named, own_inputs)
            return list(map(own_copy, results)), own_inputs
        except (JournalError, UnreadableValueError) as error:
            attempt.flow.stop_run_at_next_commit(error)
            raise

    def _keep(self, attempt: Attempt, result: Any) -> Any:
        codec = attempt.flow.codec
        if codec is None:
            iterators.check_result(attempt, result)
            return result
        attempt.stored = codec.store(result, f"the result of task {attempt.path!r}")
        return attempt.stored


class FunctionBody(_Body):
    __slots__ = ("_function",)

    def __init__(self, function: Callable[..., Any], binding: Binding) -> None:
        super().__init__(binding)
        self._function = function

    def run(self, attempt: Attempt) -> Any:
        args, kwargs, lengths = self._prepare(attempt)
        return self._finish(attempt, finished(self._function(*args, **kwargs), attempt), lengths)

    async def arun(self, attempt: Attempt) -> Any:
        args, kwargs, lengths = self._prepare(attempt)
        return self._finish(attempt, await self._function(*args, **kwargs), lengths)

    def _prepare(self, attempt: Attempt) -> tuple[list[Any], dict[str, Any], _Lengths]:
        args, kwargs = self._arguments(attempt)
        named = (*zip(self._binding.depends_on, args, strict=True), *kwargs.items())
        lengths = [(name, value, len(value)) for name, value in named if type(value) in CONTAINERS]
        for keyword in reversed(self._binding.keywords):
            kwargs[keyword] = args.pop()
        return args, kwargs, lengths

    def _finish(self, attempt: Attempt, result: Any, lengths: _Lengths) -> Any:
        for name, value, length in lengths:
            if len(value) != length and not _is_in(value, result):
                warn_of_lost_change(f"Task {attempt.path!r}", name, value)
        return self._keep(attempt, result)


class InputBody(FunctionBody):
    """The fallback of a task that is a flow. It is called with that flow's input."""

    __slots__ = ("_flow",)

    def __init__(self, function: Callable[..., Any], binding: Binding, flow: Flow) -> None:
        super().__init__(function, binding)
        self._flow = flow

    def _prepare(self, attempt: Attempt) -> tuple[list[Any], dict[str, Any], _Lengths]:
        plan = self._flow._plan
        return [flow_input(plan, self._binding.depends_on, *self._arguments(attempt))], {}, []


class FlowBody(_Body):
    __slots__ = ("_flow",)

    def __init__(self, flow: Flow, binding: Binding) -> None:
        super().__init__(binding)
        self._flow = flow

    def run(self, attempt: Attempt) -> Any:
        return self._keep(attempt, run_nested(self._flow, self._input(attempt), attempt))

    async def arun(self, attempt: Attempt) -> Any:
        return self._keep(attempt, await arun_nested(self._flow, self._input(attempt), attempt))

    def _input(self, attempt: Attempt) -> Any:
        plan = self._flow._plan
        return flow_input(plan, self._binding.depends_on, *self._arguments(attempt))


def _is_in(value: Any, result: Any) -> bool:
    if type(result) is dict:
        return value is result or any(value is part for part in result.values())
    parts = result if type(result) in (list, tuple) else ()
    return value is result or any(value is part for part in parts)
