"""The instruments that call LangChain's callback handlers.

To a handler, a call of a flow is a run of a chain, each attempt is a run inside that, and each
router is a run inside its node's. LangChain gives a manager for each, here called a chain run. Its
methods are coroutines under the async driver, so the code here is written as `MaybeAsync`.
"""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from towpath.compat.emitter import TaskEmitter
from towpath.compat.metadata import INTEGRATION, TAG_HIDDEN, call_metadata, task_metadata
from towpath.compat.pregel import taps_output, traits_of
from towpath.core.errors import Cancelled, GraphBubbleUp
from towpath.core.superstep.commands import START
from towpath.runtime.context import FlowContext
from towpath.runtime.drivers.maybe_async import MaybeAsync, aresolve, resolve
from towpath.runtime.instruments import Instrument
from towpath.runtime.options import RunOptions
from towpath.runtime.result import result_of
from towpath.runtime.tasks.attempt import Attempt
from towpath.system.extras import needing

_CHAIN_RUN = object()
"""The key under which an attempt keeps its chain run."""


class AttemptCallbacks(Instrument):
    """Reports each attempt as a run inside `parent_run`. A handler that raises fails the attempt.

    A `@task` call has only this, since it is a task of the attempt that makes it. The emitter says
    what a task's input and output look like, so that handlers and streams see the same.
    """

    wants_details = True

    def __init__(self, emitter: TaskEmitter, parent_run: Any) -> None:
        self._emitter = emitter
        self.chain_run = parent_run

    def attempt_started(self, attempt: Attempt) -> Awaitable[None] | None:
        return _carry_out(self._start_attempt(attempt), attempt.is_async, attempt)

    def attempt_ended(self, attempt: Attempt) -> Awaitable[None] | None:
        return _carry_out(self._end_attempt(attempt), attempt.is_async, attempt)

    def _start_attempt(self, attempt: Attempt) -> MaybeAsync[None]:
        task = attempt.task
        if not traits_of(task.node).is_traced:
            return
        tag = "seq:step:1" if attempt.flow.is_task_call else f"graph:step:{task.epoch.step}"
        manager = self.chain_run.get_child(tag)
        manager.add_metadata(task_metadata(attempt))
        if task.node.name == START:
            manager.add_tags([TAG_HIDDEN], inherit=False)
        if (policy := traits_of(task.node).trace_policy) is not None:
            from towpath.compat.trace_policy import under_policy

            manager.handlers = under_policy(manager.handlers, policy, attempt.path)
        input = self._emitter.traced_input_of(task)
        attempt.locals[_CHAIN_RUN] = yield manager.on_chain_start(None, input, name=task.node.title)

    def _end_attempt(self, attempt: Attempt) -> MaybeAsync[None]:
        if not traits_of(attempt.task.node).is_traced:
            return
        chain_run = attempt.locals[_CHAIN_RUN]
        if attempt.error is not None:
            yield chain_run.on_chain_error(attempt.error)
            return
        output = self._emitter.output_of(attempt)
        # A task's output is its one chunk in `astream_events`.
        for handler in filter(taps_output, self.chain_run.inheritable_handlers):
            if attempt.is_async:
                yield _tap_async(handler, chain_run.run_id, output)
            else:
                list(handler.tap_output_iter(chain_run.run_id, iter([output])))
        yield chain_run.on_chain_end(output)


class CallCallbacks(AttemptCallbacks):
    """Reports a call of a flow as a run of a chain, and its attempts as runs inside that."""

    def __init__(self, emitter: TaskEmitter, options: RunOptions, name: str, input: Any) -> None:
        super().__init__(emitter, None)
        with needing("langchain-core", "A call with callbacks"):
            from langchain_core.runnables import config
        self._langchain = config
        self._options = options
        self._name = options.config.get("run_name") or name
        self._input = input

    def call_started(self, scope: str) -> Awaitable[None] | None:
        return _carry_out(self._start_call(scope), self._options.is_async)

    def call_ended(self, flow: FlowContext) -> Awaitable[None] | None:
        return _carry_out(self._end_call(flow), self._options.is_async)

    def call_stopped(self, error: BaseException) -> Awaitable[None] | None:
        return _carry_out(self._fail_call(error), self._options.is_async)

    def _start_call(self, scope: str) -> MaybeAsync[None]:
        config = self._options.config
        config = config | {"metadata": INTEGRATION | call_metadata(config, scope)}
        if self._options.is_async:
            manager: Any = self._langchain.get_async_callback_manager_for_config(config)
        else:
            manager = self._langchain.get_callback_manager_for_config(config)
        self.chain_run = yield manager.on_chain_start(
            None, self._input, name=self._name, run_id=config.get("run_id")
        )

    def _end_call(self, flow: FlowContext) -> MaybeAsync[None]:
        try:
            result, _ = result_of(flow)
        except (Exception, GraphBubbleUp, Cancelled) as error:
            yield from self._fail_call(error)
        else:
            yield self.chain_run.on_chain_end(self._emitter.output_of_call(result))

    def _fail_call(self, error: BaseException) -> MaybeAsync[None]:
        if self.chain_run is not None:
            yield self.chain_run.on_chain_error(error)


def chain_run_of(attempt: Attempt) -> Any:
    """Return LangChain's manager of the attempt's run, or None if its call has no callbacks."""
    return attempt.locals.get(_CHAIN_RUN) if attempt.flow.attempt_instruments else None


def call_router(
    attempt: Attempt, name: str, router: Callable[[Any], Any], state: Any
) -> MaybeAsync[Any]:
    """Call a router, as a run inside its node's attempt if that has callbacks."""
    if (parent_run := chain_run_of(attempt)) is None:
        return (yield router(state))
    chain_run = yield parent_run.get_child("seq:step:3").on_chain_start(None, state, name=name)
    try:
        choice = yield router(state)
    except Exception as error:
        yield chain_run.on_chain_error(error)
        raise
    yield chain_run.on_chain_end(choice)
    return choice


async def _tap_async(handler: Any, run_id: Any, output: Any) -> None:
    async def chunks() -> AsyncIterator[Any]:
        yield output

    async for _ in handler.tap_output_aiter(run_id, chunks()):
        pass


def _carry_out(
    steps: MaybeAsync[None], is_async: bool, attempt: Attempt | None = None
) -> Awaitable[None] | None:
    """Run the steps now or, for an async caller, return what it is to await."""
    return aresolve(steps) if is_async else resolve(steps, attempt)
