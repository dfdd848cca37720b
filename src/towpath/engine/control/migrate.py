"""Moving an unfinished run to changed code, and finding the runs that need that."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from towpath.common.text import did_you_mean, listing
from towpath.core.dag.plan import DagPlan
from towpath.core.errors import Fatal, IncompatibleFlowError, InvalidInputError, RunConflictError
from towpath.core.events import (
    Checkpoint,
    Event,
    RunMigrated,
    StepAmended,
)
from towpath.core.migrations import after_migration, as_migrated
from towpath.core.names import check_by
from towpath.core.plan import Plan, names_in
from towpath.core.state.tasks import TaskTable
from towpath.core.status import RunStatus
from towpath.core.superstep.plan import SuperstepPlan
from towpath.core.values import Stored, are_equal
from towpath.journal.codec.decoding import decode_exactly
from towpath.journal.codec.encoding import Codec
from towpath.journal.leases import LeaseManager
from towpath.journal.log.effects import read_effect_state
from towpath.journal.log.reader import ThreadReader
from towpath.journal.log.writer import ThreadWriter
from towpath.journal.protocols import END_OF_THREAD, ROOT, RunRow, migrations_scope
from towpath.journal.state.deltas import DROP, SET
from towpath.journal.state.history import CheckpointRecord, History
from towpath.runtime.effects.lookup import declared_effect
from towpath.runtime.inputs.conversion import migrated_input
from towpath.runtime.opening.compatibility import ResumePoint, obstacles_in

StateChange = Callable[[dict[str, Any]], Mapping[str, Any]]


def what_strands(reader: ThreadReader, run: RunRow, plan: Plan) -> list[str]:
    """Why this plan could not carry the run on, or could not undo its effects."""
    obstacles = obstacles_in(_standing(reader, run, plan), reader, run.id)
    loose = (it.intent for it in read_effect_state(reader, run.id).unresolved(True))
    intents = {(it.name, it.instance): it for it in loose}
    for intent in (it for it in intents.values() if it.can_undo or it.can_reconcile):
        try:
            declared_effect(intent, plan)
        except Fatal as error:
            obstacles.append(str(error))
    return [*dict.fromkeys(obstacles)]


def record_migration(
    leases: LeaseManager,
    run: RunRow,
    plan: Plan,
    rename: Mapping[str, str],
    change: StateChange | None,
    by: str | None,
) -> None:
    journal = leases.journal
    with leases.holding_if_free(run.thread) as lease:
        if lease is None:
            raise RunConflictError(
                f"A process has run {run.id!r}. Stop that before you migrate it."
            )
        latest = journal.runs.find(thread=run.thread, limit=1)[0]
        if latest.id != run.id or latest.status in (RunStatus.SUCCEEDED, RunStatus.CANCELLED):
            raise RunConflictError(f"Run {run.id!r} is over, so there is nothing to migrate.")
        if plan.name != run.flow:
            raise InvalidInputError(
                f"Run {run.id!r} is of the flow {run.flow!r}, and cannot move to {plan.name!r}. "
                "Give the new code the same name."
            )
        reader = ThreadReader(journal, run.thread, decode_exactly)
        migration = _Migration(reader, latest, Codec(plan.limits, portable=journal.is_durable), by)
        entries = list(migration.entries(_standing(reader, latest, plan), rename, change))
        writer = ThreadWriter(journal, lease)
        writer.run = latest
        for scope, events in entries:
            writer.stage(scope, events)
            writer.stage(migrations_scope(run.id, scope), events[:1])
        writer.commit()


def _standing(reader: ThreadReader, run: RunRow, plan: Plan) -> ResumePoint:
    return ResumePoint.read(
        plan, reader, ROOT, reader.start_of(run), (run.first_seq, END_OF_THREAD)
    )


class _Migration:
    def __init__(self, reader: ThreadReader, run: RunRow, codec: Codec, by: str | None) -> None:
        self._reader = reader
        self._run = run
        self._codec = codec
        self._by = check_by(by)

    def entries(
        self, standing: ResumePoint, rename: Mapping[str, str], change: StateChange | None
    ) -> Iterator[tuple[str, list[Event]]]:
        """For this flow and those nested in it. It raises unless all of them can then go on."""
        plan, started = standing.plan, standing.started
        own = {
            old: new
            for old, new in rename.items()
            if "/" not in old or (new in plan.nodes and old in _names(standing))
        }
        self._check_names(standing, own)
        shape = self._codec.store(plan.shape(), "the flow's shape")
        event = RunMigrated(plan.name, plan.version, shape, own, started.input, {}, self._by)
        events: list[Event] = [event]
        if change is not None and started.rule == plan.rule_name:
            events = self._with_change(standing, event, change)
        if isinstance(plan, DagPlan) and started.rule == plan.rule_name and not started.path:
            assert isinstance(events[0], RunMigrated)
            input = migrated_input(self._codec, plan, started, events[0].input)
            events[0] = events[0]._replace(input=input)
        moved = _moved(standing, events)
        # The old shape still tells what has changed, but for the wiring, which a person accepts.
        lost = [
            it
            for it in replace(moved, started=started).dropped_keys(self._reader)
            if change is None
        ]
        obstacles = [*moved.obstacles(self._reader), *_unwritable(moved)]
        if lost:
            obstacles.append(f"The state has {listing(lost)}: move or drop that with state=...")
        if obstacles:
            where = f" in {started.path!r}" if started.path else ""
            raise IncompatibleFlowError(
                f"This migration is not enough for run {self._run.id!r}{where}, and nothing was "
                f"changed. {' '.join(obstacles[:8])}"
            )
        yield standing.scope, events
        for name, nested in moved.nested(self._reader, self._run.id):
            paths = (old.partition("/") for old in rename if old not in own)
            inside = {
                rest: rename[f"{head}/{rest}"]
                for head, _, rest in paths
                if own.get(head, head) == name
            }
            yield from self.entries(nested, inside, None)

    def _check_names(self, standing: ResumePoint, rename: Mapping[str, str]) -> None:
        known, nodes = _names(standing), standing.plan.nodes
        for old, new in rename.items():
            if new not in nodes:
                raise InvalidInputError(
                    f"The new flow has no task {new!r} to rename {old!r} to."
                    + did_you_mean(new, nodes)
                )
            if old not in known:
                raise InvalidInputError(
                    f"Run {self._run.id!r} has no task {old!r} to rename."
                    + (did_you_mean(old, known) or " Has it been migrated already?")
                )
        after = [rename.get(name, name) for name in known]
        if twice := [name for name in dict.fromkeys(rename.values()) if after.count(name) > 1]:
            raise InvalidInputError(f"Two tasks would both be called {listing(twice)}.")

    def _with_change(
        self, standing: ResumePoint, event: RunMigrated, change: StateChange
    ) -> list[Event]:
        plan = standing.plan
        if isinstance(plan, SuperstepPlan):
            assert standing.step is not None
            stored = self._stored(History(self._reader, standing.scope).state())
            new = self._changed(stored, change, list(plan.channels))
            changes = {
                key: (SET, it)
                for key, it in new.items()
                if key not in stored or not are_equal(stored[key], it)
            }
            gone = self._codec.store(None, "nothing")
            changes |= {key: (DROP, gone) for key in stored if key not in new}
            return [event, StepAmended(standing.step.checkpoint.step, changes, (), ())]
        assert isinstance(plan, DagPlan)
        completed = TaskTable(after_migration(standing.events, event)).completed
        results = {it.name: it.result for it in completed if it.item is None and it.items is None}
        new = self._changed(event.input | results, change, [*plan.inputs, *results])
        if dropped := [name for name in results if name not in new]:
            raise InvalidInputError(
                f"state= has left out {listing(dropped)}. Finished work stays: to redo it, fork."
            )
        inputs = {key: it for key, it in new.items() if key not in results}
        inputs |= {key: it for key, it in event.input.items() if key in results}
        changed = {name: new[name] for name, it in results.items() if not are_equal(it, new[name])}
        return [event._replace(input=inputs, results=changed)]

    def _changed(
        self, old: dict[str, Stored], change: StateChange, keys: list[str]
    ) -> dict[str, Stored]:
        new = change({key: value.load() for key, value in old.items()})
        if not isinstance(new, Mapping):
            raise InvalidInputError(f"state= must return the new state as a dict, not {new!r:.60}.")
        for key in (key for key in new if key not in keys):
            raise InvalidInputError(
                f"state= has returned {key!r}, which the new flow has no place for."
                + (did_you_mean(key, keys) or f" It takes {listing(keys)}.")
            )
        return self._stored(new)

    def _stored(self, values: Mapping[str, Any]) -> dict[str, Stored]:
        return {key: self._codec.store(it, f"the migrated {key!r}") for key, it in values.items()}


def _names(standing: ResumePoint) -> list[str]:
    return names_in(standing.started.shape.load())


def _moved(standing: ResumePoint, events: list[Event]) -> ResumePoint:
    """How it would stand with these events recorded."""
    assert isinstance(events[0], RunMigrated)
    started, step = as_migrated(standing.started, events[0]), standing.step
    if step is None:
        return replace(
            standing, started=started, events=after_migration(standing.events, events[0])
        )
    checkpoint, *rest = after_migration([step.checkpoint, *step.events], events[0])
    assert isinstance(checkpoint, Checkpoint)
    step = CheckpointRecord(
        step.seq, step.at, checkpoint, rest, [it for it in rest if type(it) is StepAmended]
    )
    return replace(standing, started=started, events=step.events_of_last_run(), step=step)


def _unwritable(standing: ResumePoint) -> Iterator[str]:
    """What an unfinished step has yet to write is not part of the state that `state=` changes."""
    plan, step = standing.plan, standing.step
    if isinstance(plan, SuperstepPlan) and step is not None:
        done = (it.result.writes for it in TaskTable(standing.events).completed)
        keys = [key for writes in done for key in writes if key not in plan.channels]
        if keys:
            yield f"Its unfinished step has written {listing(keys)}, which the new graph lacks."
        for target, sources, arrived in step.checkpoint.joins:
            if (target, tuple(sources)) not in plan.joins:
                yield f"{listing(arrived)} has reached a join into {target!r} that has changed."
