"""The state graph's start rule: tasks run in steps, with a barrier between them.

All tasks of a step read the state as it was when the step began. When the last one has ended,
their writes go through the reducers in a fixed order (nodes by name, then Sends as they were
sent), a checkpoint is recorded, and the edges that they took make the next step.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from towpath.core.errors import GraphRecursionError, IncompatibleFlowError
from towpath.core.events import Checkpoint
from towpath.core.machine import Machine
from towpath.core.names import did_you_mean, listing
from towpath.core.status import COMPLETED, RUNNING, SETTLED
from towpath.core.task import TaskState
from towpath.core.values import Stored, shallow_copy

if TYPE_CHECKING:
    from towpath.core.step_plan import JoinEdge, StepPlan

START = "__start__"
END = "__end__"

Sent = tuple[str, Any, Stored | None]
"""A Send: its node, its argument, and that argument as it is stored."""

Outcome = tuple[dict[str, Any], Sequence[str], Sequence[Sent], dict[str, Any] | None]
"""A task's result: its writes, the nodes that its routers chose, its Sends, and the next state.

Only a step's lone task knows the next state, and only if it made one to show to a router.
"""

NO_ARGUMENT: Any = object()


class StepRule:
    """A task's `input` is the state, its Send's argument if it has one, and whether it is alone."""

    def __init__(self, plan: StepPlan, machine: Machine) -> None:
        self._plan = plan
        self._machine = machine
        self._ledger = machine.setup.ledger
        self._state = {key: empty() for key, empty in plan.empties.items()}
        self._is_written = False
        self._tasks: list[TaskState] = []
        self._positions: dict[tuple[str, int | None], int] = {}
        self._unknown: list[str] = []
        self._arrived: dict[JoinEdge, set[str]] = {}
        self._failed: list[TaskState] = []
        self.step = -2  # Of the last checkpoint. A thread's first has step -1.
        self._last_step = machine.setup.step_limit

    def restore(self, checkpoint: Checkpoint, state: dict[str, Any]) -> None:
        self._state = self._plan.in_order(self._state | state)
        self._is_written = True
        self.step = checkpoint.step
        self._last_step = checkpoint.step + 2 + self._machine.setup.step_limit
        arrived = {(target, tuple(sources)): some for target, sources, some in checkpoint.joins}
        self._arrived = {join: set(arrived[join]) for join in self._plan.joins if join in arrived}
        names = [*checkpoint.next, *(name for name, _ in checkpoint.sends)]
        self._unknown = [name for name in dict.fromkeys(names) if name not in self._plan.nodes]
        if not self._unknown:
            sends = [(name, stored.load(), stored) for name, stored in checkpoint.sends]
            self._make_tasks(checkpoint.next, sends)
            self._positions = {(t.node.name, t.item): i for i, t in enumerate(self._tasks)}

    def begin(self, input: dict[str, Any], stored: dict[str, Stored] | None) -> None:
        self._arrived.clear()
        self._make_tasks((START,), ())
        self.step += 1
        try:
            self._checkpoint("input", self._state, (START,), ())
        except Exception as error:
            self._machine.collapse(error)
        else:
            self._enter(input, stored)

    def recover(self, stored: dict[str, Stored], settled: list[TaskState]) -> None:
        self._check_nodes(self._unknown)
        self._failed = [task for task in settled if task.gave_up]
        if self._failed:
            self._halt(self._failed[0])
        elif self._tasks and self._tasks[0].node.name == START:
            self._enter({key: value.load() for key, value in stored.items()}, stored)
        else:
            for task in self._tasks:
                if task.status not in SETTLED:
                    self._machine.offer(task)

    def find(self, name: str, item: int | None) -> TaskState:
        self._check_nodes(self._unknown)
        return self._tasks[self._positions[name, item]]

    def replace(self, task: TaskState) -> None:
        self._tasks[self._positions[task.node.name, task.item]] = task

    def recall(self, task: TaskState, stored: Any) -> None:
        writes, chosen, sends = stored
        self._check_nodes([*chosen, *(name for name, _ in sends)])
        task.result = (
            {key: value.load() for key, value in writes.items()},
            chosen,
            [(name, argument.load(), argument) for name, argument in sends],
            None,
        )

    def settled(self, task: TaskState) -> None:
        if task.status is not COMPLETED:
            self._failed.append(task)
            if len(self._failed) == 1:
                self._halt(task)

    def idle(self) -> None:
        machine = self._machine
        if self._failed:
            machine.blame(self._failed)
            return
        try:
            if self._tasks:
                self._end_step()
            if self.step >= self._last_step:
                raise GraphRecursionError(
                    f"Recursion limit of {machine.setup.step_limit} reached without hitting a stop "
                    "condition. You can increase the limit by setting the `recursion_limit` "
                    "config key."
                )
            if self._tasks:
                machine.spend(len(self._tasks))
            else:
                self._warn_of_loose_ends()
                machine.succeed()
        except Exception as error:
            machine.collapse(error)
        else:
            for task in self._tasks:
                machine.offer(task)

    def result(self) -> dict[str, Any] | None:
        return self._state if self._is_written else None

    def _enter(self, input: dict[str, Any], stored: dict[str, Stored] | None) -> None:
        """The input is what START writes. START needs running only if a router hangs on it."""
        start = self._tasks[0]
        if start.status in SETTLED:
            return
        if self._plan.routes_at_start:
            start.input = (self._state, input, True)
            self._machine.offer(start)
        else:
            self._machine.pass_through(start, (input, (), (), None), (stored, (), ()))

    def _halt(self, failed: TaskState) -> None:
        """The step cannot end now. A sync task cannot be stopped, so its work is awaited."""
        for task in self._tasks:
            if task.status is not RUNNING or task.node.run is None:
                self._machine.stop(task, f"{failed.label} failed", collateral=True)

    def _end_step(self) -> None:
        plan, tasks = self._plan, self._tasks
        names: Sequence[str]
        if len(tasks) == 1 and not plan.joins:
            task = tasks[0]
            written, names, sends, state = task.result
            if state is None:
                state = plan.applied(self._state, written, shallow_copy)
            edges = plan.nodes[task.node.name].edges
            if not names:
                names = edges
            elif edges or len(names) > 1:
                names = sorted({*names, *edges})
        else:
            state, written, names, sends = self._merge(tasks)
        if written:
            self._is_written = True
        self._state = state
        self.step += 1
        if self._ledger is not None:
            self._checkpoint("loop", written, names, sends)
        self._make_tasks(names, sends)

    def _merge(
        self, tasks: list[TaskState]
    ) -> tuple[dict[str, Any], dict[str, None], list[str], list[Sent]]:
        plan = self._plan
        ran = {task.node.name for task in tasks}
        names = {edge for name in ran for edge in plan.nodes[name].edges}
        written: dict[str, None] = {}
        sends: list[Sent] = []
        for task in tasks:
            written.update(dict.fromkeys(task.result[0]))
            names.update(task.result[1])
            sends += task.result[2]
        state = tasks[0].result[3]
        if state is None:
            state = plan.merged(self._state, ((task.node, task.result[0]) for task in tasks))
        for join in {join for name in ran for join in plan.joins_from.get(name, ())}:
            arrived = self._arrived.setdefault(join, set())
            arrived.update(ran.intersection(join.sources))
            if len(arrived) == len(join.sources):
                names.add(join.target)
                del self._arrived[join]
        return state, written, sorted(names), sends

    def _make_tasks(self, names: Sequence[str], sends: Sequence[Sent]) -> None:
        nodes, state = self._plan.nodes, self._state
        alone = len(names) + len(sends) == 1
        tasks = self._tasks = []
        for name in names:
            tasks.append(TaskState(nodes[name], None, (state, NO_ARGUMENT, alone)))
        if sends:
            for item, (name, argument, _) in enumerate(sends):
                tasks.append(TaskState(nodes[name], item, (state, argument, alone)))

    def _checkpoint(
        self, source: str, keys: Iterable[str], names: Sequence[str], sends: Sequence[Sent]
    ) -> None:
        if self._ledger is None:
            return
        whole, changes = self._ledger.changes(self._state, keys, len(self._tasks))
        stored = [(name, stored) for name, _, stored in sends if stored is not None]
        joins = [(j.target, list(j.sources), sorted(some)) for j, some in self._arrived.items()]
        metadata = self._machine.setup.metadata
        self._machine.record(
            Checkpoint(self.step, source, whole, changes, list(names), stored, joins, metadata)
        )

    def _warn_of_loose_ends(self) -> None:
        warn = self._machine.setup.warn
        for join, arrived in self._arrived.items():
            missing = [source for source in join.sources if source not in arrived]
            warn(
                f"Node {join.target!r} did not run: it waits for {listing(missing)}, which the "
                "run never reached. To run it after whichever branches are taken, give each "
                "branch its own edge to it and add it with defer=True."
            )
        if self._ledger is not None and (strays := self._ledger.strays(self._state)):
            warn(
                f"Something inside {listing(strays)} was changed in place and not returned, so "
                "the change is not in the journal. Return the changed value from the node."
            )

    def _check_nodes(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._plan.nodes:
                raise IncompatibleFlowError(
                    f"The run goes on at node {name!r}, and this graph has none of that name."
                    f"{did_you_mean(name, self._plan.nodes)} Resume it with the graph that began "
                    "it, or give the thread a new input."
                )
