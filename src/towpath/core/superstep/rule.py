"""The state graph's start rule: tasks run in steps, with a barrier between them.

All tasks of a step read the state as it was when the step began. When the last one has ended,
their writes go through the reducers in a fixed order (nodes by name, then Sends as they were
sent), a checkpoint is recorded, and the edges that they took make the next step.

`step_edits.py` has the ways in which a person changes a graph's course between steps.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from towpath.common.text import did_you_mean, listing
from towpath.core.errors import GraphRecursionError, IncompatibleFlowError, ParentCommand
from towpath.core.events import Checkpoint, Pause, RoutedFailure, StepAmended, StoredResult
from towpath.core.machine import Machine
from towpath.core.plan import HANDLER
from towpath.core.status import COMPLETED, RUNNING, SETTLED, RunStatus
from towpath.core.superstep.commands import START
from towpath.core.superstep.error_steps import as_stored, clean_up, divert, mark_handlers
from towpath.core.superstep.joins import PendingJoins
from towpath.core.superstep.results import (
    Sent,
    StepInput,
    StepResult,
    load_sends,
    load_writes,
    sent_task,
    stored_sends,
)
from towpath.core.task import TaskState
from towpath.core.values import Stored, shallow_copy

if TYPE_CHECKING:
    from towpath.core.superstep.plan import SuperstepPlan


class SuperstepRule:
    """A task's `input` is a `StepInput`, and its `result` is a `StepResult`."""

    last_checkpoint: Checkpoint | None = None
    lineage: dict[str, Any] | None = None  # Fields for the next checkpoint, if it branches off.
    ran: Sequence[str] = ()  # The nodes that edges led to, in the last step that had any.
    input: dict[str, Stored] | None = None  # While the entry has yet to write it.
    unknown: Sequence[str] = ()  # Stored as next, and not in this graph.
    shown_state: dict[str, Any] | None = None  # The state, as of the last write that a caller sees.
    edits = 0
    first_names: dict[str, str] | None = None  # Those of the restored step, for an edit to keep.
    _escape: Any = None

    def __init__(self, plan: SuperstepPlan, machine: Machine) -> None:
        config = machine.config
        self.plan = plan
        self.machine = machine
        self.state = {key: empty() for key, empty in plan.empties.items()}
        self.tasks: list[TaskState] = []
        self.pending_joins = PendingJoins(plan)
        self.step = -2  # Of the last checkpoint. A thread's first has step -1.
        self.last_step = config.step_limit
        self._ledger = config.ledger
        self._positions: dict[tuple[str, int | None], int] = {}
        self._failed: list[TaskState] = []
        self._is_plain = not (plan.joins or plan.deferred or plan.lapsing)
        self._has_gates = bool(config.before or config.after or config.is_draining)

    @property
    def turn(self) -> int:
        return self.step - self.edits

    def loaded(self) -> None:
        """Do nothing: a graph's values are fetched before it is restored, so it never waits."""

    def unfetched_results(self) -> Sequence[Stored]:
        return ()

    def restore(
        self, checkpoint: Checkpoint, state: dict[str, Any], amendments: Sequence[StepAmended]
    ) -> None:
        self.state = self.shown_state = self.plan.in_order(self.state | state)
        self.last_checkpoint, self.step = checkpoint, checkpoint.step
        self.ran, self.input, self.edits = checkpoint.ran, checkpoint.input, checkpoint.edits
        self.last_step = checkpoint.step + 2 + self.machine.config.step_limit
        self.pending_joins.restore(checkpoint)
        names = sorted({*checkpoint.next, *(name for it in amendments for name in it.next)})
        sends = [*checkpoint.sends, *(send for it in amendments for send in it.sends)]
        wanted = dict.fromkeys([*names, *(name for name, _ in sends), *checkpoint.deferred])
        self.unknown = [name for name in wanted if name not in self.plan.nodes]
        if not self.unknown:
            self.make_tasks(names, load_sends(sends))
            mark_handlers(self.tasks, checkpoint.caught, checkpoint.source)
            self._positions = {(t.node.name, t.item): i for i, t in enumerate(self.tasks)}

    def begin(self, input: dict[str, Any], stored: dict[str, Stored] | None) -> None:
        self.shown_state = None
        try:
            self.await_input(stored)
        except Exception as error:
            self.machine.termination.fail(error)
        else:
            self._enter(input)

    def await_input(self, stored: dict[str, Stored] | None) -> None:
        """Drop all that was pending, and make the step in which the input is written."""
        self.pending_joins, self.input, self.unknown = PendingJoins(self.plan), stored, ()
        lapsed = [key for key in self.plan.lapsing if key in self.state]
        self.state = {key: value for key, value in self.state.items() if key not in lapsed}
        self.next_step("input", [*self.state, *lapsed], (self.plan.entry,), ())
        for watcher in self.machine.watchers:
            watcher.step_ended((), self.last_checkpoint)

    def recover(self, stored: dict[str, Stored], settled: list[TaskState]) -> None:
        self.check_nodes(self.unknown)
        self._failed = [task for task in settled if task.gave_up and not divert(task)]
        self.tell_of_resuming()
        if self._failed and not self._failed[0].cleans_up:
            self.halt(f"{self._failed[0].label} failed")
        elif self.input is not None:
            self._enter(dict(load_writes(self.input)))
        elif self.tasks:
            self._launch()

    def tell_of_resuming(self) -> None:
        for watcher in self.machine.watchers:
            watcher.step_ended(None, self.last_checkpoint)

    def find(self, name: str, item: int | None) -> TaskState:
        self.check_nodes(self.unknown)
        return self.tasks[self._positions[name, item]]

    def replace(self, task: TaskState) -> None:
        self.tasks[self._positions[task.node.name, task.item]] = task

    def recall(self, task: TaskState, stored: StoredResult) -> None:
        self.check_nodes([*stored.chosen, *(send.node for send in stored.sends)])
        task.result = StepResult(
            load_writes(stored.writes), stored.chosen, load_sends(stored.sends)
        )
        if stored.parent_command is not None and self._escape is None:
            self._escape = stored.parent_command.load()

    def settled(self, task: TaskState) -> None:
        if task.status is not COMPLETED:
            if task.gave_up and not divert(task):
                self._failed.append(task)
                if len(self._failed) == 1 and not task.cleans_up:
                    self.halt(f"{task.label} failed")
        elif task.escape is not None and self._escape is None:
            self._escape = task.escape

    def begins_step(self, task: TaskState) -> bool:
        return task.node.name != START and not any(each.attempt for each in self.tasks)

    def cancel(self) -> None:
        for task in self.tasks:
            if not task.cleans_up:
                self.machine.wind_down(task)

    def halt(self, reason: str) -> None:
        """The step cannot end now. A sync task cannot be stopped, so its work is awaited."""
        for task in self.tasks:
            if task.status is not RUNNING or task.node.run is None:
                self.machine.stop(task, reason, collateral=True)

    def idle(self) -> None:
        machine = self.machine
        if machine.is_cancelling and not machine.is_held:
            clean_up(self)
        elif self._failed and not machine.is_cancelling:
            machine.termination.blame(self._failed)
        elif self._escape is not None:
            if machine.waiting:
                machine.config.warn(
                    f"A Command to the parent has ended the graph, so the question of "
                    f"{listing(map(machine.path_of, machine.waiting))} is dropped."
                )
            machine.termination.end(RunStatus.SUCCEEDED)
        elif machine.is_held:
            machine.termination.pause(Pause.QUESTION)
        else:
            try:
                self._turn()
            except Exception as error:
                machine.termination.fail(error)

    def result(self) -> Any:
        if self._escape is not None:
            raise ParentCommand(self._escape)
        output, plan = self.output(), self.plan
        if output is None:
            return None
        return plan.shown(output, plan.outputs if plan.hides_keys and not plan.sole_key else None)

    def output(self) -> dict[str, Any] | None:
        """The state for the caller, with the writes of a paused step's finished tasks."""
        done = [task for task in self.tasks if task.status is COMPLETED and task.result.writes]
        if not done:
            return self.state if self.machine.waiting else self.shown_state
        return self.plan.merged(self.state, ((task.node.name, task.result.writes) for task in done))

    def end_step(self, tasks: Sequence[TaskState], source: str = "loop") -> None:
        plan = self.plan
        names: Sequence[str]
        changed: Collection[str]
        caught: Sequence[RoutedFailure] = ()
        if len(tasks) == 1 and self._is_plain and not tasks[0].routed:
            task = tasks[0]
            result: StepResult = task.result
            written, names, sends = result.writes, result.chosen, result.sends
            state = result.next_state
            if state is None:
                state = plan.applied(self.state, written, shallow_copy)
            edges = task.node.edges  # type: ignore[attr-defined]
            if not names:
                names = edges
            elif edges or len(names) > 1:
                names = sorted({*names, *edges})
            changed = written
        else:
            state, written, names, sends = self._merge(tasks, source)
            caught = [
                RoutedFailure(it.routed, it.caught) for it in tasks if it.routed and it.caught
            ]
            changed = [*written, *(key for key in plan.lapsing if key not in written)]
        if written and not (plan.hides_keys and written.keys().isdisjoint(plan.outputs)):
            self.shown_state = state
        self.state = state
        if self._ledger is not None:
            self.input = None
            if source == "loop":
                self.ran = [task.node.name for task in tasks if task.item is None] or self.ran
        self.next_step(source, changed, names, sends, caught)
        for watcher in self.machine.watchers:
            watcher.step_ended(written, self.last_checkpoint)

    def next_step(
        self,
        source: str,
        changed: Iterable[str],
        names: Sequence[str],
        sends: Sequence[Sent],
        caught: Sequence[RoutedFailure] = (),
    ) -> None:
        self.step += 1
        if self._ledger is not None:
            self._checkpoint(source, changed, names, sends, caught)
        self.make_tasks(names, sends)
        if caught:
            mark_handlers(self.tasks, caught, source)

    def make_tasks(self, names: Sequence[str], sends: Sequence[Sent]) -> None:
        nodes, state = self.plan.nodes, self.state
        alone = len(names) + len(sends) == 1
        tasks = self.tasks = []
        given = StepInput(state, alone)
        for name in names:
            tasks.append(TaskState(nodes[name], None, given))
        if sends:
            for item, send in enumerate(sends):
                tasks.append(sent_task(nodes[send.node], item, state, send.argument, alone))

    def check_nodes(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.plan.nodes:
                raise IncompatibleFlowError(
                    f"The run goes on at node {name!r}, and this graph has none of that name."
                    f"{did_you_mean(name, self.plan.nodes)} Resume it with the graph that began "
                    "it, or give the thread a new input."
                )

    def _turn(self) -> None:
        machine, ended = self.machine, self.tasks
        if ended:
            self.end_step(ended)
        if self._has_gates and self._is_held(ended, machine.config.after):
            return
        if self.step >= self.last_step:
            raise GraphRecursionError(
                f"Recursion limit of {machine.config.step_limit} reached without hitting a stop "
                "condition. You can increase the limit by setting the `recursion_limit` "
                "config key."
            )
        if not self.tasks:
            self._warn_of_loose_ends()
            machine.termination.finish()
        elif not (self._has_gates and self._is_held(self.tasks, machine.config.before)):
            machine.reserve_tasks(len(self.tasks))
            self._launch()

    def _launch(self) -> None:
        machine = self.machine
        if self._has_gates and machine.config.is_draining and machine.config.is_draining():
            machine.termination.pause(Pause.DRAINED)
            return
        for watcher in machine.watchers:
            watcher.step_starting()
        if len(self.tasks) > 1 and (is_free := machine.config.is_free) is not None:
            machine.slots = machine.config.max_concurrency + sum(map(is_free, self.tasks))
        for task in self.tasks:
            machine.offer(task)

    def _is_held(self, tasks: Sequence[TaskState], breakpoints: Collection[str]) -> bool:
        if not any(task.node.name in breakpoints for task in tasks):
            return False
        for watcher in self.machine.watchers:
            watcher.breakpoint_reached()
        # With nothing left to hold back, only a flow around this one has a reason to wait.
        if self.tasks or self.machine.config.prefix:
            self.machine.termination.pause(Pause.BREAKPOINT)
        return not self.machine.active or self.machine.is_cancelling

    def _enter(self, input: dict[str, Any]) -> None:
        """The input is what the entry writes, or what it is called with."""
        entry = next(task for task in self.tasks if task.node.name == self.plan.entry)
        if entry.status in SETTLED:
            return
        entry.input = StepInput(self.state, len(self.tasks) == 1, input)
        if not self.plan.only_writes(input):
            self._launch()
        else:
            self.machine.pass_through(entry, StepResult(input), StoredResult(self.input or {}))
            for task in self.tasks:
                self.machine.offer(task)

    def _merge(
        self, tasks: Sequence[TaskState], source: str
    ) -> tuple[dict[str, Any], dict[str, None], list[str], list[Sent]]:
        plan = self.plan
        written: dict[str, None] = {}
        chosen: set[str] = set()
        sends: list[Sent] = []
        for task in tasks:
            written.update(dict.fromkeys(task.result.writes))
            chosen.update(task.result.chosen)
            sends += task.result.sends
        state = tasks[0].result.next_state if len(tasks) == 1 else None
        if state is None:
            state = plan.merged(
                self.state, ((task.node.name, task.result.writes) for task in tasks)
            )
        if plan.lapsing:
            state = {k: it for k, it in state.items() if k in written or k not in plan.lapsing}
        due = {task.node.name for task in self.tasks if task.item is None}
        if source == "loop":
            self.pending_joins.begun(due)
        owed = set() if source == "loop" else self.pending_joins.owed(due)
        ran = {task.node.name for task in tasks if not task.routed and task.node.role != HANDLER}
        names = self.pending_joins.after(ran, chosen, owed)
        return state, written, names, sends

    def _checkpoint(
        self,
        source: str,
        changed: Iterable[str],
        names: Sequence[str],
        sends: Sequence[Sent],
        caught: Sequence[RoutedFailure],
    ) -> None:
        assert self._ledger is not None
        config, pending_joins = self.machine.config, self.pending_joins
        whole, changes = self._ledger.changes(self.state, changed, len(self.tasks))
        checkpoint = Checkpoint(
            self.step,
            source,
            whole,
            changes,
            list(names),
            stored_sends(sends) if sends else (),
            () if self._is_plain else pending_joins.joins(),
            config.metadata,
            () if self._is_plain else sorted(pending_joins.deferred),
            self.ran,
            self.input,
            list(changed) if whole and source != "input" else (),
            config.within,
            config.is_transient,
            edits=self.edits,
        )
        if caught or source != "loop":
            self.edits += source in ("update", "fork")
            self.edits = self.step + 1 if source == "input" else self.edits
            checkpoint = checkpoint._replace(
                edits=self.edits,
                caught=[as_stored(each, config) for each in caught],
                first_names=self.first_names if source in ("update", "fork") else None,
            )
        if self.lineage is not None:
            checkpoint, self.lineage = checkpoint._replace(**self.lineage), None
        self.last_checkpoint = checkpoint
        self.machine.record(checkpoint)

    def _warn_of_loose_ends(self) -> None:
        warn = self.machine.config.warn
        for target, missing in self.pending_joins.starved():
            warn(
                f"Node {target!r} did not run: it waits for {listing(missing)}, which the "
                "run never reached. To run it after whichever branches are taken, give each "
                "branch its own edge to it and add it with defer=True."
            )
        if self._ledger is not None and (strays := self._ledger.strays(self.state)):
            warn(
                f"Something inside {listing(strays)} was changed in place and not returned, so "
                "the change is not in the journal. Return the changed value from the node."
            )
