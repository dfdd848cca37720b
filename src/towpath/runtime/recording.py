"""The link between one machine and its scope in the journal: beginning, committing, recovering."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from towpath.common.text import listing
from towpath.core.errors import InvalidUpdateError
from towpath.core.events import (
    Checkpoint,
    CheckpointRef,
    Event,
    RunEnded,
    RunStarted,
    TaskCompleted,
    TaskDropped,
    TaskProgressed,
    last_status_event,
)
from towpath.core.machine import Machine
from towpath.core.migrations import former_names, in_present_terms
from towpath.core.plan import Plan
from towpath.core.recovery import check_nothing_undone, reopen, replay, retry_events, suspects
from towpath.core.status import RunStatus
from towpath.core.superstep.edits import copy_step
from towpath.core.superstep.plan import SuperstepPlan
from towpath.core.superstep.rule import SuperstepRule
from towpath.core.task import TaskState
from towpath.core.values import Stored
from towpath.journal.codec.encoding import Codec
from towpath.journal.log.reader import ThreadReader
from towpath.journal.log.writer import ThreadWriter
from towpath.journal.protocols import END_OF_THREAD
from towpath.journal.state.deltas import DeltaEncoder
from towpath.journal.state.history import CheckpointRecord, History
from towpath.runtime.opening.compatibility import ResumePoint, check_can_carry_on
from towpath.runtime.tasks.attempt import Attempt

if TYPE_CHECKING:
    from towpath.runtime.context import FlowContext

BACKLOGS = {"async": 8, "exit": 1000}
"""For the durabilities that let a run go ahead of the disk: by how many entries."""


class Recorder:
    def __init__(
        self, writer: ThreadWriter, reader: ThreadReader, codec: Codec, scope: str, plan: Plan
    ) -> None:
        self.writer = writer
        self.reader = reader
        self.codec = codec
        self.scope = scope
        self.lane = ""  # Its scope without the ids, so the same in every step.
        self.ledger = DeltaEncoder(codec, plan.untracked if isinstance(plan, SuperstepPlan) else ())
        self.warm: DeltaEncoder | None = None  # An earlier run's, which is at the thread's head.
        self.has_checkpointed = False
        self.epoch = 0  # The event that the tasks now in flight follow from.
        self.seqs: dict[int, int] = {}  # Of the latest checkpoints, by their steps.
        self._new_run = ""
        self.is_replaced = False  # A later attempt at the task around its flow has the scope.
        self.is_provisional = False  # A later attempt at that task may not come back to it.
        self.nested: WeakValueDictionary[str, Recorder] | None = None  # The run's, by scope.
        self._settled: list[TaskState] = []

    def announce(
        self,
        machine: Machine,
        stored: dict[str, Stored],
        settings: Mapping[str, Any],
        run_id: str = "",
    ) -> None:
        plan = machine.plan
        shape = self.codec.store(plan.shape(), "the flow's shape")
        kept = self.codec.store(dict(settings), "the config")
        path = machine.config.prefix.removesuffix("/")
        self._new_run = run_id
        machine.record(
            RunStarted(path, plan.name, plan.version, plan.rule_name, shape, stored, kept)
        )

    def restore(
        self, flow: "FlowContext", history: History, is_head: bool = True
    ) -> CheckpointRecord | None:
        """Take up a graph's state. Unless it is the scope's latest, what follows branches off."""
        rule = flow.machine.rule
        if not isinstance(rule, SuperstepRule):
            return None
        step = history.newest()
        if not is_head:
            rule.lineage = {"parent": 0 if step is None else step.seq}
        if step is None:
            return None
        warm, self.warm, checkpoint = self.warm, None, step.checkpoint
        is_latest = is_head and history.is_open_ended
        state = self.ledger.take_over(warm, rule.plan.conversations) if warm and is_latest else None
        if state is None:
            state = history.state()
            if is_head:
                self.ledger.adopt(state, history.cost())
        rule.restore(checkpoint, state, step.amendments)
        self.epoch, self.seqs = step.seq, {checkpoint.step: step.seq}
        flow.first_names = step.first_names
        rule.first_names = step.first_names or None
        return step

    def fork(
        self, machine: Machine, step: CheckpointRecord, origin: Sequence[CheckpointRef]
    ) -> None:
        """Copy the checkpoint that has been restored. Its nested flows go on from `origin`."""
        rule = machine.rule
        assert isinstance(rule, SuperstepRule)
        lineage = rule.lineage if origin[0][0] == self.scope else {"parent": 0}
        rule.lineage = (lineage or {}) | {"origin": origin}
        copy_step(rule, step.amendments)

    def replay(
        self,
        flow: "FlowContext",
        started: RunStarted,
        span: tuple[int, int] = (1, END_OF_THREAD),
        retry: bool = False,
    ) -> list[Event]:
        """Bring the machine to where the journal says that the flow stands."""
        machine = flow.machine
        if isinstance(machine.plan, SuperstepPlan):
            step = self.restore(flow, History(self.reader, self.scope, span[1]))
            events = [] if step is None else step.events_of_last_run()
        else:
            first, *rest = self.reader.forwards(self.scope, *span)
            self.epoch, events = first.seq, in_present_terms([it.event for it in rest])
            step, flow.first_names = None, former_names(events)
        check_can_carry_on(
            ResumePoint(machine.plan, self.scope, started, self.epoch, events, step), flow
        )
        ended = last_status_event(events)
        if retry and isinstance(ended, RunEnded) and ended.status is RunStatus.FAILED:
            if flow.parent is None:
                check_nothing_undone(flow.run_id, flow.effect_log.state)
            for event in retry_events(events):
                machine.record(event)
                events.append(event)
        self._settled = replay(machine, events)
        if machine.status is RunStatus.SUCCEEDED and isinstance(machine.rule, SuperstepRule):
            machine.rule.tell_of_resuming()
        return events

    def reopen(self, flow: "FlowContext") -> None:
        if flow.parent is None:
            flow.effect_log.note_crash()
        self._settled += reopen(flow.machine)
        if tasks := suspects(flow.machine):
            flow.effect_log.isolate(tasks, flow)
        if flow.effect_log.quarantine is not None:
            flow.machine.need_gate().has_quarantine = True

    def go_on(self, flow: "FlowContext", input: dict[str, Stored]) -> None:
        rule = flow.machine.rule
        if flow.machine.termination.is_closing:
            return
        checkpoint = rule.last_checkpoint if isinstance(rule, SuperstepRule) else None
        if checkpoint is not None and checkpoint.updates:
            assert isinstance(rule, SuperstepRule) and rule.plan.apply_update is not None
            for update in [stored.load() for stored in checkpoint.updates]:
                try:
                    rule.plan.apply_update(flow, update)
                except Exception as error:
                    misfit = InvalidUpdateError(
                        f"The fork's update of {listing(update)} does not fit: "
                        f"{type(error).__name__}: {error}. Fork again with another value."
                    )
                    misfit.__cause__ = error
                    flow.machine.termination.collapse(misfit)
                    return
        rule.recover(input, self._settled)
        flow.wake_due()

    def commit(self, flow: "FlowContext", only_stage: bool) -> None:
        """With `only_stage`, a commit that must be made now is left to the caller."""
        machine, options = flow.machine, flow.options
        events = machine.events
        if not events:
            return
        machine.events = []
        with self.writer.staging:
            if self.is_replaced:
                return
            first = self.writer.stage(self.scope, events, self._new_run)
        for seq, event in enumerate(events, first):
            if type(event) is Checkpoint:
                self.epoch = self.seqs[event.step] = seq
                self.seqs.pop(event.step - 8, None)
                self.has_checkpointed = True
                if flow.first_names:
                    flow.first_names = event.first_names or {}
            elif type(event) is RunStarted and not self.seqs:
                self.epoch = seq
        if options.parent is not None and any(type(event) is TaskCompleted for event in events):
            self._forgive_crashes(options.parent, only_flows=False)
        elif machine.crashed and any(type(event) is TaskDropped for event in events):
            # A task's own code could call the flow again, and have it fail anew for ever.
            self._forgive_crashes(options.parent, only_flows=True)
        if options.durability != "sync" and (options.parent is not None or machine.active):
            self._commit_later(options.durability)
        elif not only_stage:
            self.writer.commit()

    def take_scope(self, holder: Attempt) -> None:
        """A flow that was left behind, as at a time-out, may still be running in it."""
        root = holder.holders()[-1].flow.recorder
        assert root is not None
        with self.writer.staging:
            if holder.is_dropped:
                holder.check_wanted()
            root.nested = WeakValueDictionary() if root.nested is None else root.nested
            if (earlier := root.nested.get(self.scope)) is not None:
                earlier.is_replaced = True
            root.nested[self.scope] = self

    def started(self) -> RunStarted | None:
        """How this nested flow began, if it has."""
        first = next(self.reader.forwards(self.scope), None)
        return first.event if first and isinstance(first.event, RunStarted) else None

    def _commit_later(self, durability: str) -> None:
        backlog = self.writer.backlog
        if backlog >= BACKLOGS[durability] or not self.reader.journal.is_durable:
            self.writer.commit()
        elif durability == "async":
            self.writer.submit()

    def _forgive_crashes(self, holder: Attempt | None, only_flows: bool) -> None:
        """Clear the crashes of the tasks around this flow, which has got further."""
        recorder: Recorder | None = self
        while holder is not None and not (recorder and recorder.is_provisional):
            task, recorder = holder.task, holder.flow.recorder
            if only_flows and not task.node.is_flow:
                return
            if task.crashes and recorder is not None:
                task.crashes = 0
                self.writer.stage(recorder.scope, [TaskProgressed(task.node.name, task.item)])
            holder = holder.flow.parent
