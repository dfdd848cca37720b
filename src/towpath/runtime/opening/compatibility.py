"""Whether the flow at hand can carry on a run that other code began. It only reads."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from towpath.common.text import did_you_mean, listing
from towpath.core.dag.plan import DagPlan
from towpath.core.errors import IncompatibleFlowError
from towpath.core.events import Event, RunStarted, TaskCompleted, TaskEvent, TaskFailed, TaskStarted
from towpath.core.migrations import former_names, in_present_terms
from towpath.core.plan import Plan
from towpath.core.superstep.plan import SuperstepPlan
from towpath.core.task import label
from towpath.journal.log.reader import ThreadReader
from towpath.journal.protocols import END_OF_THREAD
from towpath.journal.state.history import CheckpointRecord, History, task_id
from towpath.runtime.inputs.conversion import unconverted_in
from towpath.runtime.tasks.attempt import scope_in
from towpath.system.diagnostics import warn

FIX = "Resume it with the flow that began it, or move it to this one with run.migrate(...)."


@dataclass
class ResumePoint:
    """Where one flow of a run stands, beside the plan that is to carry it on."""

    plan: Plan
    scope: str
    started: RunStarted
    epoch: int
    events: Sequence[Event]  # A DAG's, or those of a graph's present step.
    step: CheckpointRecord | None

    @classmethod
    def read(
        cls,
        plan: Plan,
        reader: ThreadReader,
        scope: str,
        started: RunStarted,
        span: tuple[int, int] = (1, END_OF_THREAD),
    ) -> ResumePoint:
        if started.rule != DagPlan.rule_name:
            step = History(reader, scope, span[1]).newest()
            events = [] if step is None else step.events_of_last_run()
            return cls(plan, scope, started, 0 if step is None else step.seq, events, step)
        first, *rest = reader.forwards(scope, *span)
        return cls(
            plan, scope, started, first.seq, in_present_terms([it.event for it in rest]), None
        )

    def nested(self, reader: ThreadReader, run_id: str) -> Iterator[tuple[str, ResumePoint]]:
        """The flows that its unfinished tasks are, each with its task's name."""
        nodes, step = self.plan.nodes, self.step
        first_names = former_names(self.events) if step is None else step.first_names
        if not any(node.is_flow for node in nodes.values()):
            return
        begun = {(it.name, it.item): None for it in self.events if type(it) is TaskStarted}
        done = {(it.name, it.item) for it in self.events if type(it) is TaskCompleted}
        for name, item in (task for task in begun if task not in done and task[0] in nodes):
            if (inner := nodes[name].inner) is None:
                continue
            first = first_names.get(name, name)
            scope = scope_in(
                self.scope, first, task_id(reader.thread, self.epoch, label(first, item))
            )
            for recorded in reader.forwards(scope):
                if isinstance(recorded.event, RunStarted):
                    started = reader.after_migrations(recorded.event, run_id, scope)
                    yield name, ResumePoint.read(inner(), reader, scope, started)
                break

    def obstacles(self, reader: ThreadReader) -> Iterator[str]:
        plan, started = self.plan, self.started
        if started.rule != plan.rule_name:
            yield f"The run was begun by {started.flow!r}, another kind of flow than {plan.name!r}."
            return
        if started.version != plan.version:
            yield (
                f"The run began on {started.flow!r} with version={started.version!r}, and this "
                f"one has version={plan.version!r}."
            )
        if isinstance(plan, DagPlan):
            yield from self._of_dag(plan, started.shape.load())
        elif isinstance(plan, SuperstepPlan) and self.step is not None:
            yield from self._of_graph(plan, self.step, reader)

    def dropped_keys(self, reader: ThreadReader) -> list[str]:
        """Those that have a value in a graph's state, and that the plan no longer has."""
        plan, step = self.plan, self.step
        if not isinstance(plan, SuperstepPlan) or step is None:
            return []
        gone = [key for key in self.started.shape.load()["keys"] if key not in plan.channels]
        if not gone:
            return []
        held = {*History(reader, self.scope).changes(), *(step.checkpoint.input or ())}
        held.update(
            key for it in self.events if type(it) is TaskCompleted for key in it.result.writes
        )
        return [key for key in gone if key in held]

    def _of_dag(self, plan: DagPlan, shape: dict[str, Any]) -> Iterator[str]:
        if not self.started.path and (missing := plan.missing_inputs(self.started.input)):
            yield f"{plan.name!r} now needs the input {listing(missing)}, which the run lacks."
        if not self.started.path and (misfit := unconverted_in(plan, self.started)):
            yield f"The run began before {plan.name!r} had an input_schema. {misfit}"
        recorded = dict.fromkeys(it.name for it in self.events if isinstance(it, TaskEvent))
        yield from _lacking([name for name in recorded if name not in plan.nodes], plan, "has")
        sizes = {it.name for it in self.events if isinstance(it, TaskEvent) and it.item is not None}
        done = dict.fromkeys(it.name for it in self.events if type(it) is TaskCompleted)
        for name in (name for name in recorded if name in plan.nodes):
            node = plan.nodes[name]
            if name in sizes and node.for_each is None:
                yield f"The run has items of {name!r}, which no longer has for_each."
            added = [
                it for it in node.upstream if it not in shape["tasks"].get(name, node.upstream)
            ]
            if added and name in done:
                yield f"Task {name!r} has finished, and now depends on {listing(added)} too."

    def _of_graph(
        self, plan: SuperstepPlan, step: CheckpointRecord, reader: ThreadReader
    ) -> Iterator[str]:
        checkpoint, wanted = step.checkpoint, [*step.checkpoint.deferred]
        for part in (checkpoint, *step.amendments):
            wanted += [*part.next, *(name for name, _ in part.sends)]  # type: ignore[attr-defined]
        for event in self.events:
            if type(event) is TaskCompleted:
                wanted += [*event.result.chosen, *(name for name, _ in event.result.sends)]
            elif type(event) is TaskFailed and event.routed is not None:
                wanted.append(event.routed)
        unknown = [name for name in dict.fromkeys(wanted) if name not in plan.nodes]
        yield from _lacking(unknown, plan, "goes on at")
        before = self.started.shape.load()
        for target, sources, arrived in checkpoint.joins:
            is_changed = (target, tuple(sources)) not in plan.joins
            if is_changed and [target, list(sources)] in before.get("joins", ()):
                yield f"{listing(arrived)} has reached a join into {target!r} that has changed."
        added = [key for key in plan.channels if key not in before["keys"]]
        if added and (dropped := self.dropped_keys(reader)):
            yield f"The state has {listing(dropped)}, and this graph has {listing(added)} instead."


def obstacles_in(standing: ResumePoint, reader: ThreadReader, run_id: str) -> list[str]:
    path = standing.started.path
    found = [f"In {path!r}: {it}" if path else it for it in standing.obstacles(reader)]
    for _, nested in standing.nested(reader, run_id):
        found += obstacles_in(nested, reader, run_id)
    return found


def check_can_carry_on(standing: ResumePoint, reader: ThreadReader, run_id: str) -> None:
    if obstacles := obstacles_in(standing, reader, run_id):
        raise IncompatibleFlowError(" ".join([*obstacles[:8], FIX]))
    if dropped := standing.dropped_keys(reader):
        warn(f"The state has {listing(dropped)}, which this graph lacks, so that is dropped.")


def _lacking(names: Sequence[str], plan: Plan, verb: str) -> Iterator[str]:
    if names:
        kind = "task" if isinstance(plan, DagPlan) else "node"
        close = did_you_mean(names[0], plan.nodes)
        yield f"The run {verb} {kind} {listing(names)}, which this flow lacks.{close}"
