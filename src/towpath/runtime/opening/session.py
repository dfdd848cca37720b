"""How a call gets its execution. This is the call that records nothing."""

import threading
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib import import_module
from typing import Any

from towpath.common.imports import if_imported
from towpath.common.text import listing
from towpath.core.plan import Plan
from towpath.core.superstep.plan import SuperstepPlan
from towpath.core.values import Stored
from towpath.journal.codec.encoding import Codec
from towpath.runtime.context import FlowContext, RunContext
from towpath.runtime.observer import Observer, observer_for
from towpath.runtime.options import RunOptions
from towpath.runtime.tasks.attempt import join_scope
from towpath.system.diagnostics import warn


class Session:
    blocks = False
    """Whether `open`, `close` and commits wait for I/O."""
    is_run = True
    """Else it only changes a thread's state, which metrics and spans are not told of."""
    observer: Observer | None = None
    """Only a run's own session has one, and the driver ends it."""
    _unrecorded: FlowContext | None = None

    def __init__(self, plan: Plan, input: dict[str, Any], options: RunOptions) -> None:
        self.plan = plan
        self.options = options
        self._input = input

    def open(self) -> FlowContext | None:
        """None means that the thread is busy: pause, and ask again."""
        parent = self.options.parent
        run = RunContext(self.plan) if parent is None else parent.flow.run
        flow = FlowContext(run, self.plan, self.options)
        self._unrecorded = flow
        flow.machine.begin(self._input)
        return flow

    def observe(self, flow: FlowContext) -> None:
        """Let metrics and spans watch a flow that is about to be driven."""
        if not self.is_run:
            return
        if flow.parent is not None:
            observer = flow.parent.flow.observer
        elif flow.is_compensation:
            observer = self.observer
        else:
            _capture_logs()
            observer = self.observer = observer_for(flow)
        if observer is not None:
            observer.watch(flow)

    def parked(self, reader: object, flow: FlowContext) -> AbstractContextManager[None]:
        """Around the time for which a stream's reader has the floor."""
        return nullcontext()

    def must_reopen(self, flow: FlowContext) -> bool:
        """Return whether the driver is to open the call again, now that this flow is at rest."""
        return False

    @property
    def holds_thread(self) -> bool:
        """If so, `close` gives it back."""
        return False

    def close(self, error: BaseException | None) -> None:
        """Called however the call ends, and perhaps twice."""
        flow = self._unrecorded
        if error is None or flow is None or flow.parent is not None:
            return
        if loose := flow.run.effects.unresolved(is_undoing=True):
            names = listing(dict.fromkeys(record.intent.name for record in loose))
            warn(
                f"{self.plan.name!r} was stopped by {type(error).__name__}, and with no journal "
                f"its effects cannot be undone: {names}."
            )


@cache
def _capture_logs() -> None:
    import_module("towpath.runtime.logs")  # Not sooner, since `logging` is slow to import.


def place_call(options: RunOptions, kind: str = "") -> str:
    """Give a nested call its scope. The suffix, which is returned, tells a task's calls apart."""
    assert options.parent is not None
    suffix = options.suffix = f"{kind}{options.parent.number_call(kind) or ''}"
    options.scope = join_scope(options.parent.scope, suffix)
    return suffix


def is_in_loop() -> bool:
    running_loop = if_imported("asyncio", "_get_running_loop")
    return running_loop is not None and running_loop() is not None


def present_caller() -> object:
    """The asyncio task that this code runs in, or else its thread."""
    task = if_imported("asyncio.tasks", "current_task")() if is_in_loop() else None
    return task or threading.current_thread()


def store_input(
    codec: Codec, plan: Plan, input: dict[str, Any], whose: str = ""
) -> dict[str, Stored]:
    untracked = plan.untracked if isinstance(plan, SuperstepPlan) else ()
    return {
        key: codec.store(value, f"the input {key!r}{whose}")
        for key, value in input.items()
        if key not in untracked
    }
