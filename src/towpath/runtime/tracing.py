"""LangChain's callbacks: a call, each of its tasks and each router is a run of a chain.

Imported only for a call that has callbacks.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from towpath.core.errors import Cancelled, GraphBubbleUp
from towpath.core.superstep.commands import START
from towpath.runtime.drivers.maybe_async import MaybeAsync, aresolve, resolve
from towpath.runtime.result import result_of
from towpath.runtime.task_config import TAG_HIDDEN, call_metadata, task_metadata
from towpath.runtime.tasks.attempt import Attempt
from towpath.system.extras import needing

with needing("langchain-core", "A call with callbacks"):
    from langchain_core.runnables.config import (
        get_async_callback_manager_for_config,
        get_callback_manager_for_config,
    )

if TYPE_CHECKING:
    from towpath.runtime.context import FlowContext
    from towpath.runtime.options import RunOptions


class Trace:
    def __init__(self, options: RunOptions, name: str, input: Any) -> None:
        self._options = options
        self._name = options.config.get("run_name") or name
        self._input = input
        self.run: Any = None

    def start(self) -> MaybeAsync[None]:
        config: Any = self._options.config | {"metadata": call_metadata(self._options)}
        if self._options.is_async:
            manager: Any = get_async_callback_manager_for_config(config)
        else:
            manager = get_callback_manager_for_config(config)
        run_id = config.get("run_id")
        self.run = yield manager.on_chain_start(None, self._input, name=self._name, run_id=run_id)

    def continued(self, holder: Attempt) -> Trace:
        """For a `@task` call, which is no run of its own, but a task under the one that calls."""
        trace = _Continued(self._options, self._name, None)
        trace.run = holder.span
        return trace

    def end(self, flow: FlowContext) -> MaybeAsync[None]:
        try:
            result, _ = result_of(flow)
        except (Exception, GraphBubbleUp, Cancelled) as error:
            yield from self.fail(error)
        else:
            yield self.run.on_chain_end(result)

    def fail(self, error: BaseException) -> MaybeAsync[None]:
        if self.run is not None:
            yield self.run.on_chain_error(error)


class _Continued(Trace):
    def end(self, flow: FlowContext) -> MaybeAsync[None]:
        yield None

    def fail(self, error: BaseException) -> MaybeAsync[None]:
        yield None


class TracedAttempt(Attempt):
    def run(self) -> None:
        try:
            resolve(self._start(), self)
            super().run()
            resolve(self._end(), self)
        except BaseException as error:  # A handler that asks to raise fails the task.
            self.error = error

    async def arun(self) -> None:
        try:
            await aresolve(self._start())
            await super().arun()
            await aresolve(self._end())
        except BaseException as error:
            self.error = error

    def _start(self) -> MaybeAsync[None]:
        flow, task = self.flow, self.task
        assert flow.options.trace is not None and flow.emitter is not None
        manager = flow.options.trace.run.get_child(f"graph:step:{flow.step}")
        manager.add_metadata(task_metadata(self))
        if task.node.name == START:
            manager.add_tags([TAG_HIDDEN], inherit=False)
        input = self._processed("process_inputs", flow.emitter.input_of(task))
        self.span = yield manager.on_chain_start(None, input, name=task.node.title)

    def _end(self) -> MaybeAsync[None]:
        assert self.flow.emitter is not None
        if self.error is not None:
            yield self.span.on_chain_error(self.error)
            return
        output = self.flow.emitter.output_of(self)
        for handler in self.span.handlers:
            if hasattr(handler, "tap_output_iter"):  # So `astream_events` has the task's chunk.
                list(handler.tap_output_iter(self.span.run_id, iter([output])))
        yield self.span.on_chain_end(self._processed("process_outputs", output))

    def _processed(self, hook: str, payload: Any) -> Any:
        process = getattr(self.task.node.trace_policy, hook, None)
        return payload if process is None else process(payload)


def traced_call(
    attempt: Attempt, name: str, call: Callable[[Any], Any], input: Any
) -> MaybeAsync[Any]:
    span = yield attempt.span.get_child("seq:step:3").on_chain_start(None, input, name=name)
    try:
        output = yield call(input)
    except Exception as error:
        yield span.on_chain_error(error)
        raise
    yield span.on_chain_end(output)
    return output
