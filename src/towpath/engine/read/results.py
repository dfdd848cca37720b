"""A run's values, read from the journal without its flow."""

from collections.abc import Container, Iterable
from typing import Any

from towpath.core.dag.plan import DagPlan
from towpath.core.events import (
    STATUS_EVENTS,
    Event,
    RunCompensating,
    RunEnded,
    RunNeedsAttention,
)
from towpath.core.failure import Failure
from towpath.core.migrations import in_present_terms
from towpath.core.state.tasks import TaskTable
from towpath.core.status import RunStatus
from towpath.core.values import loaded
from towpath.journal.log.reader import ThreadReader
from towpath.journal.protocols import ROOT, RunRow
from towpath.journal.state.history import History


def state_of(reader: ThreadReader, run: RunRow, leave_out: Container[str] = ()) -> dict[str, Any]:
    """A graph's state at its last checkpoint, or the results that a DAG has so far."""
    started = reader.start_of(run)
    shape = started.shape.load()
    if started.rule == DagPlan.rule_name:
        values, order = _dag_results(reader, run, leave_out), shape["tasks"]
    else:
        values, order = (
            History(reader, ROOT, reader.span_of(run)[1]).state(),
            shape["keys"],
        )
    return in_order(values, order)


def in_order(values: dict[str, Any], order: Iterable[str]) -> dict[str, Any]:
    return {key: values[key] for key in order if key in values} | values


def result_of(reader: ThreadReader, run: RunRow) -> Any:
    """What `invoke` gave, for a run that has succeeded."""
    shape, state = reader.start_of(run).shape.load(), state_of(reader, run)
    if "sole_key" in shape:
        return state.get(shape["sole_key"])
    return {key: state[key] for key in shape.get("outputs", state) if key in state}


def verdict_of(reader: ThreadReader, run: RunRow) -> RunEnded | RunCompensating | None:
    """How it has ended, or will end once its effects are undone."""
    for _, _, event in reader.backwards(ROOT, *reader.span_of(run)):
        if isinstance(event, RunEnded | RunCompensating):
            return event
        if type(event) in STATUS_EVENTS and not isinstance(event, RunNeedsAttention):
            break
    return None


def failure_of(reader: ThreadReader, run: RunRow) -> Failure | None:
    may_have = run.status in (RunStatus.FAILED, RunStatus.COMPENSATING, RunStatus.NEEDS_ATTENTION)
    verdict = verdict_of(reader, run) if may_have else None
    return None if verdict is None else verdict.failure


def dag_events(reader: ThreadReader, run: RunRow) -> list[Event]:
    return in_present_terms([it.event for it in reader.forwards(ROOT, *reader.span_of(run))])


def _dag_results(reader: ThreadReader, run: RunRow, leave_out: Container[str]) -> dict[str, Any]:
    table, results = TaskTable(dag_events(reader, run)), {}
    for task in table.completed:
        if task.item is not None or task.name in leave_out:
            continue
        if task.items is None:
            results[task.name] = task.result.load()
        else:
            items = (table.task(task.name, item) for item in range(task.items))
            results[task.name] = [loaded(item.result) for item in items]
    return results
