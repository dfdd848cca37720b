"""`update_state`: a call that writes checkpoints, and runs no node."""

from collections.abc import Sequence
from typing import Any

from towpath.common.text import listing
from towpath.core.errors import InvalidInputError, InvalidUpdateError
from towpath.core.events import CheckpointRef, Pause, QuestionWithdrawn
from towpath.core.state.questions import Questions
from towpath.core.state.resume_point import CheckpointRecord
from towpath.core.state.tasks import TaskTable
from towpath.core.status import RunStatus
from towpath.core.superstep.commands import END
from towpath.core.superstep.rule import SuperstepRule
from towpath.core.task import label
from towpath.graph.compiler import Program
from towpath.graph.history.as_node import write_updates
from towpath.graph.history.sessions import GraphSession
from towpath.graph.history.snapshots import config_of
from towpath.graph.supersteps import rule_of
from towpath.graph.types import StateUpdate
from towpath.journal.leases import LeaseManager
from towpath.journal.protocols import ROOT, RunRow
from towpath.journal.state.history import History
from towpath.runtime.context import FlowContext
from towpath.runtime.opening.session import store_input
from towpath.runtime.options import RunOptions
from towpath.runtime.recording import Recorder
from towpath.system.diagnostics import warn

_AS_INPUT, _AS_COPY = "__input__", "__copy__"


class EditSession(GraphSession):
    """`program` is that of the graph, nested or not, whose checkpoint the config names."""

    def __init__(
        self,
        program: Program,
        supersteps: Sequence[Sequence[Sequence[Any]]],
        options: RunOptions,
        leases: LeaseManager,
        thread: str,
    ) -> None:
        if not supersteps:
            raise InvalidInputError("No supersteps provided.")
        if not all(supersteps):
            raise InvalidInputError("No updates provided.")
        super().__init__(program, None, options, leases, thread)
        self._supersteps = [[StateUpdate(*update) for update in each] for each in supersteps]

    def new_config(self, flow: FlowContext) -> dict[str, Any]:
        place = CheckpointRef(self._scope, flow.machine.epoch.seq)
        return config_of(self._reader.thread, place, flow.machine.config.within)

    def _start(self, recorder: Recorder, latest: RunRow | None) -> FlowContext:
        seq = None if self._checkpoint_id is None else self._origin_places()[-1].seq
        if self._scope == ROOT:
            flow, step = self._take_up(recorder, latest, seq)
        else:
            flow, step = self._take_up_nested(recorder, seq)
        machine, rule = flow.machine, rule_of(flow)
        for updates in self._supersteps:
            self._apply(flow, rule, updates, step)
            step = None
        if self._scope == ROOT and rule.tasks:
            machine.termination.pause(Pause.EDITED)
        elif self._scope == ROOT:
            machine.termination.end(RunStatus.SUCCEEDED)
        return flow

    def _take_up_nested(
        self, root: Recorder, seq: int | None
    ) -> tuple[FlowContext, CheckpointRecord]:
        """Only checkpoints are recorded. The task around the graph finds them when it runs."""
        recorder = Recorder(root.writer, root.reader, root.codec, self._scope, self.plan)
        flow = self._root_flow(recorder)
        flow.scope = self._scope
        step = self._restore(recorder, flow, seq)
        if step is None:
            raise InvalidInputError(
                f"The subgraph {self._scope!r} has not begun, so it has no state to update."
            )
        machine = flow.machine
        machine.config = machine.config._replace(within=step.checkpoint.within)
        if withdrawn := [QuestionWithdrawn(id) for id in Questions(step.events).ever_asked]:
            root.writer.stage(ROOT, withdrawn)
        return flow, step

    def _apply(
        self,
        flow: FlowContext,
        rule: SuperstepRule,
        updates: list[StateUpdate],
        step: CheckpointRecord | None,
    ) -> None:
        """`step` is the stored one that the rule stands at, until an edit has followed it."""
        values, as_node, _ = updates[0]
        is_special = as_node in (_AS_INPUT, _AS_COPY) or (as_node == END and values is None)
        if is_special and len(updates) > 1:
            raise InvalidUpdateError(f"Cannot apply multiple updates when updating as {as_node}.")
        if as_node == _AS_INPUT:
            rule.await_input(store_input(self._codec, self.plan, self.plan.check_input(values)))
            return
        rule.skip_input_step()
        if as_node == _AS_COPY:
            self._copy(rule, step)
            if isinstance(values, list) and values:
                write_updates(flow, [StateUpdate(*update) for update in values])
            return
        done = TaskTable(step.events if step else ()).completed
        if is_special:
            rule.clear_step(done)
            return
        if not rule.is_branching and done:
            warn(
                f"The update drops what {listing(label(it.name, it.item) for it in done)} did in "
                "the unfinished step. To keep that, resume with Command(update=...) instead."
            )
        write_updates(flow, updates)

    def _copy(self, rule: SuperstepRule, step: CheckpointRecord | None) -> None:
        """A copy stands beside its original, and so has that one's parent."""
        if rule.last_checkpoint is None:
            raise InvalidUpdateError("Cannot copy a non-existent checkpoint.")
        if step is not None:
            older = History(self._reader, self._scope, step.seq - 1).newest()
            parent = step.checkpoint.parent
            rule.branch_from((older.seq if older else 0) if parent is None else parent)
        rule.copy_step(step)
