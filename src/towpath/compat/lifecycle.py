"""`GraphCallbackHandler`, the LangChain handler that also hears when a graph pauses or resumes."""

from collections.abc import Awaitable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal
from uuid import UUID

from towpath.compat.callbacks import CallCallbacks
from towpath.core.events import StoredCheckpoint
from towpath.core.state.questions import Interrupt
from towpath.core.status import RunStatus
from towpath.core.task import TaskState
from towpath.journal.state.history import checkpoint_id
from towpath.runtime.context import FlowContext
from towpath.runtime.instruments import Instrument
from towpath.runtime.interrupts.answers import as_interrupts
from towpath.runtime.result import open_questions
from towpath.runtime.tasks.attempt import Attempt
from towpath.system.extras import needing

with needing("langchain-core", "GraphCallbackHandler"):
    from langchain_core.callbacks import BaseCallbackHandler
    from langchain_core.callbacks.manager import ahandle_event, handle_event

GraphLifecycleStatus = Literal[
    "input", "pending", "done", "interrupt_before", "interrupt_after", "out_of_steps"
]


@dataclass(frozen=True)
class _Event:
    """Where a graph stands. `run_id` is that by which callbacks know the graph's call."""

    run_id: UUID | None
    status: GraphLifecycleStatus
    checkpoint_id: str
    checkpoint_ns: tuple[str, ...]


@dataclass(frozen=True)
class GraphInterruptEvent(_Event):
    """A graph has paused at these questions or, if there are none, at a breakpoint."""

    interrupts: tuple[Interrupt, ...]


@dataclass(frozen=True)
class GraphResumeEvent(_Event):
    """A graph or a subgraph goes on from a checkpoint."""


GraphLifecycleEvent = GraphInterruptEvent | GraphResumeEvent


class GraphCallbackHandler(BaseCallbackHandler):
    """Subclass this, and pass an instance in `config["callbacks"]`. Either method may be async."""

    def on_interrupt(self, event: GraphInterruptEvent) -> Any:
        """The outermost graph has paused, and that is recorded."""

    def on_resume(self, event: GraphResumeEvent) -> Any:
        """A graph is about to go on. This is called before any of its nodes starts."""


class LifecycleCallbacks(Instrument):
    """Tells the graph handlers among those of one call when its graph resumes or pauses."""

    wants_details = True
    _flow: FlowContext

    def __init__(self, call: CallCallbacks) -> None:
        self._call = call
        self._resumed_step: int | None = None  # It is kept until the handlers have been told.
        self._status: GraphLifecycleStatus = "pending"  # It says why the graph has paused.
        self._has_run_one_to_stop_after = False

    def flow_created(self, flow: FlowContext) -> None:
        self._flow = flow

    def step_ended(
        self, written: Collection[str] | None, checkpoint: StoredCheckpoint | None
    ) -> None:
        if written is None and checkpoint is not None:
            self._resumed_step = checkpoint.step

    def attempt_settled(self, attempt: Attempt) -> None:
        self._has_run_one_to_stop_after |= attempt.task.node.name in attempt.flow.options.after

    def breakpoint_reached(self) -> None:
        self._status = "interrupt_after" if self._has_run_one_to_stop_after else "interrupt_before"

    def events_committed(
        self, flow: FlowContext, starts: Sequence[TaskState]
    ) -> Awaitable[None] | None:
        """Tell of a resume. No sooner does the checkpoint of a fork have an id."""
        step, self._resumed_step = self._resumed_step, None
        if step is None:
            return None
        return self._tell("on_resume", GraphResumeEvent(*self._place("pending", step)))

    def call_ended(self, flow: FlowContext) -> Awaitable[None] | None:
        if flow.parent is not None or flow.machine.failure is not None:
            return None
        is_waiting = flow.machine.status is RunStatus.WAITING
        interrupts = as_interrupts(open_questions(flow)) if is_waiting else ()
        if self._status == "pending" and not interrupts and not flow.run.is_at_breakpoint:
            return None
        return self._tell(
            "on_interrupt",
            GraphInterruptEvent(*self._place(self._status, flow.step - 1), interrupts),
        )

    def _place(
        self, status: GraphLifecycleStatus, step: int
    ) -> tuple[UUID, GraphLifecycleStatus, str, tuple[str, ...]]:
        """Return the fields that both kinds of event have, for the checkpoint of this step."""
        flow, recorder = self._flow, self._flow.recorder
        if recorder is None:
            id = checkpoint_id(flow.run.id, step + 2)
        else:
            id = checkpoint_id(
                recorder.reader.thread, recorder.seqs.get(step, flow.machine.epoch.seq)
            )
        return self._call.chain_run.run_id, status, id, flow.ns

    def _tell(self, method: str, event: GraphLifecycleEvent) -> Awaitable[None] | None:
        handlers = [
            it for it in self._call.chain_run.handlers if isinstance(it, GraphCallbackHandler)
        ]
        tell: Any = ahandle_event if self._flow.options.is_async else handle_event
        waiting: Awaitable[None] | None = tell(handlers, method, None, event)
        return waiting
