"""Time travel: the points of a run, what each changed, and the fields with which to fork there."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from towpath.core.events import StoredCheckpoint
from towpath.core.plan import Shape
from towpath.core.reader import in_order
from towpath.core.superstep.commands import OVERWRITE, START
from towpath.journal.protocols import ROOT
from towpath.journal.state.deltas import readable
from towpath.journal.state.history import History, checkpoint_id
from towpath.reports.pictures import status_of
from towpath.reports.report import Report
from towpath.reports.task_values import input_of, output_of
from towpath.reports.values import excerpt, is_json
from towpath.server.studio.forms import Field
from towpath.server.studio.previews import as_text

_MOST_EDITABLE = 100_000


@dataclass
class Point:
    """A graph's checkpoint, or the moment before one of a DAG's tasks."""

    number: int  # Its event's, or its task's.
    title: str
    note: str
    at: datetime | None
    fork_at: str


@dataclass
class Change:
    key: str
    how: str  # "set", "append", "patch", "remove", "drop" or "input".
    value: Any
    before: list[Any]  # The value that it replaced, if there was one.


@dataclass
class PointView:
    state: dict[str, Any]
    changes: list[Change]
    fields: list[Field]


def is_by_tasks(report: Report) -> bool:
    """Return whether the run's points are its tasks, since it has no checkpoints to go back to."""
    return not report.timeline.flows[ROOT].rule.has_checkpoints


def points_of(report: Report) -> list[Point]:
    timeline = report.timeline
    if report.row.queued_for is not None:  # The state that it will begin on is not known yet.
        return []
    if is_by_tasks(report):
        return [
            Point(
                it.number,
                it.task.name,
                report.shown(status_of(it.task)),
                it.task.history[0].started_at if it.task.history else None,
                it.task.name,
            )
            for it in timeline.root.children
        ]
    return [
        Point(
            it.seq,
            "Input" if it.step < 0 or START in it.next else f"Step {it.step}",
            ("" if it.source in ("loop", "input") else f"{it.source}; ")
            + (f"next: {', '.join(it.next)}" if it.next else "the end"),
            it.at,
            checkpoint_id(report.row.thread, it.seq),
        )
        for it in timeline.checkpoints
    ]


def view_of(report: Report, point: Point) -> PointView | None:
    """None if it has been pruned."""
    return (_at_task if is_by_tasks(report) else _at_checkpoint)(report, point)


def _at_task(report: Report, point: Point) -> PointView | None:
    tree = report.timeline.trees[point.number]
    shape = report.timeline.flows[ROOT].shape
    given = input_of(report.run, tree) or {}
    result = {} if tree.completion is None else output_of(report.run, tree)
    # Only a finished task is kept by a fork, and so only its result can be replaced.
    kept = {it.record.name for it in report.timeline.root.children if it.completion is not None}
    inputs = report.run.input_by_key()
    fields = [_field(key, given, shape, False) for key in given if key in kept]
    fields += (
        _field(key, inputs, shape, False) for key in _inputs_from(shape, tree.record.name, kept)
    )
    return PointView(given, [Change(key, "set", it, []) for key, it in result.items()], fields)


def _inputs_from(shape: Shape, first: str, kept: set[str]) -> dict[str, None]:
    """Those of the tasks that a fork at this one runs. Changing any other would do nothing."""
    again = {first}
    for name, needs in shape.dependencies.items():
        if name not in kept or not again.isdisjoint(needs):
            again.add(name)
    rerun = (name for name in shape.dependencies if name in again)
    return dict.fromkeys(key for name in rerun for key in shape.inputs_of(name))


def _at_checkpoint(report: Report, point: Point) -> PointView | None:
    reader, shape = report.run.log, report.timeline.flows[ROOT].shape
    history = History.back_from(reader, ROOT, point.number)
    if history is None or (step := history.newest()) is None:
        return None
    state, checkpoint = in_order(history.state(), shape.state_keys), step.checkpoint
    if checkpoint.input is not None:  # It is yet to be written, and a fork's update replaces it.
        given = {key: stored.load() for key, stored in checkpoint.input.items()}
        changes = [Change(key, "input", value, []) for key, value in given.items()]
        return PointView(
            state, changes, [_field(key, given, shape, False) for key in shape.state_keys]
        )
    parent = checkpoint.parent
    earlier = (
        History(reader, ROOT, point.number - 1)
        if parent is None
        else History.back_from(reader, ROOT, parent)
    )
    changes = _changes(checkpoint, {} if earlier is None else earlier.state())
    reduced = shape.reduced_keys
    return PointView(
        state, changes, [_field(key, state, shape, key in reduced) for key in shape.state_keys]
    )


def _changes(checkpoint: StoredCheckpoint, before: dict[str, Any]) -> list[Change]:
    return [
        Change(key, how, value, [before[key]] if how in ("set", "drop") and key in before else [])
        for key, change in checkpoint.changes.items()
        if not checkpoint.whole or key in checkpoint.written
        for how, value in readable(change).items()
    ]


def _field(key: str, values: dict[str, Any], shape: Shape, has_reducer: bool) -> Field:
    """What JSON cannot hold exactly is not offered for editing, which would change its type."""
    value, kind = values.get(key), shape.scalar_types.get(key)
    plain, is_cut = excerpt(value, _MOST_EDITABLE)
    if key in values and not is_cut and (is_json(value) or kind == "Path"):
        path = ["update", key, OVERWRITE] if has_reducer else ["update", key]
        if isinstance(plain, str):
            return Field(path, key, "text", value=plain, is_edit=True)
        return Field(path, key, "json", help="JSON", value=as_text(plain), is_edit=True)
    why = f"It is {'too large to edit' if is_cut else 'no JSON value'}. What you give replaces it."
    help = "What you give is added by its reducer." if has_reducer else why * (key in values)
    return Field(["update", key], key, "line" if kind in ("str", "Path") else "loose", help=help)
