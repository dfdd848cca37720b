"""The link between one machine and its scope in the journal: beginning, committing, recovering."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from towpath.core.events import (
    Checkpoint,
    Event,
    RunEnded,
    RunStarted,
    TaskCompleted,
    TaskProgressed,
)
from towpath.core.machine import Machine
from towpath.core.replay import recover, retry_events
from towpath.core.status import RunStatus
from towpath.core.step_plan import StepPlan
from towpath.core.task import TaskState
from towpath.core.values import Stored
from towpath.execution.compatibility import check_can_carry_on, warn_of_rewiring
from towpath.journal.base import END_OF_THREAD
from towpath.journal.codec.encoding import Codec
from towpath.journal.deltas import StateLedger
from towpath.journal.reader import ThreadReader
from towpath.journal.steps import History, task_id
from towpath.journal.writer import ThreadWriter

if TYPE_CHECKING:
    from towpath.execution.attempt import Attempt


class Recorder:
    def __init__(
        self, writer: ThreadWriter, reader: ThreadReader, codec: Codec, scope: str
    ) -> None:
        self.writer = writer
        self.reader = reader
        self.codec = codec
        self.scope = scope
        self.ledger = StateLedger(codec)
        self._epoch = 0  # The event that the tasks now in flight follow from.
        self._new_run = ""

    def nested(self, task: TaskState, call: str) -> "Recorder":
        """The recorder of a flow in one of this flow's tasks. `call` tells several apart."""
        name = f"{task.node.name[:64]}:{task_id(self.reader.thread, self._epoch, task.label)}"
        scope = "|".join(part for part in (self.scope, name, call) if part)
        return Recorder(self.writer, self.reader, self.codec, scope)

    def begin(
        self,
        machine: Machine,
        input: dict[str, Any],
        stored: dict[str, Stored],
        settings: Mapping[str, Any],
        run_id: str = "",
    ) -> None:
        plan = machine.plan
        if isinstance(plan, StepPlan) and run_id:
            self._restore(machine, History(self.reader.backwards(self.scope)))
        shape = self.codec.store(plan.shape(), "the flow's shape")
        kept = self.codec.store(dict(settings), "the config")
        path = machine.setup.prefix.removesuffix("/")
        self._new_run = run_id
        # A nested DAG is given its input again each time, and many items may share a large one.
        given = stored if run_id or isinstance(plan, StepPlan) else {}
        machine.record(
            RunStarted(path, plan.name, plan.version, plan.rule_name, shape, given, kept)
        )
        machine.begin(input, stored)

    def carry_on(
        self,
        machine: Machine,
        started: RunStarted,
        span: tuple[int, int] = (1, END_OF_THREAD),
        retry: bool = False,
    ) -> None:
        """Bring the machine to where the journal says that the flow stands."""
        check_can_carry_on(machine.plan, started)
        if isinstance(machine.plan, StepPlan):
            events = self._restore(machine, History(self.reader.backwards(self.scope, 1, span[1])))
        else:
            first, *rest = self.reader.forwards(self.scope, *span)
            self._epoch, events = first.seq, [recorded.event for recorded in rest]
        ended = events[-1] if events else None
        if retry and isinstance(ended, RunEnded) and ended.status is RunStatus.FAILED:
            for event in retry_events(events):
                machine.record(event)
                events.append(event)
        recover(machine, started.input, events)
        warn_of_rewiring(machine.plan, started, events)

    def commit(self, machine: Machine, parent: "Attempt | None") -> None:
        events = machine.events
        if not events:
            return
        machine.events = []
        first = self.writer.stage(self.scope, events, self._new_run)
        for seq, event in enumerate(events, first):
            if type(event) is Checkpoint or type(event) is RunStarted:
                self._epoch = seq
        if parent is not None and any(type(event) is TaskCompleted for event in events):
            self._forgive_crashes(parent)
        self.writer.commit()

    def started(self) -> RunStarted | None:
        """How this nested flow began, if it has."""
        first = next(self.reader.forwards(self.scope), None)
        return first.event if first and isinstance(first.event, RunStarted) else None

    def _restore(self, machine: Machine, history: History) -> list[Event]:
        step = history.newest()
        if step is None:
            return []
        state = history.state()
        self.ledger.adopt(state, history.cost())
        machine.rule.restore(step.checkpoint, state)
        self._epoch = step.seq
        return step.events

    def _forgive_crashes(self, holder: "Attempt | None") -> None:
        while holder is not None:
            task, recorder = holder.task, holder.execution.recorder
            if task.crashes and recorder is not None:
                task.crashes = 0
                self.writer.stage(recorder.scope, [TaskProgressed(task.node.name, task.item)])
            holder = holder.execution.parent
