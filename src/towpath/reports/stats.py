"""How flows and their tasks have fared, from the runs that have ended."""

import math
from dataclasses import dataclass, field
from heapq import nlargest
from typing import Any

from towpath.core.errors import DamagedJournalError
from towpath.core.status import ENDED, RunStatus, TaskStatus
from towpath.core.task import without_items
from towpath.engine.client import Client
from towpath.engine.read.reader import RunReader
from towpath.engine.read.timeline import TaskTree
from towpath.reports.critical_path import critical_path
from towpath.reports.report import attempts_of, has_had_trouble
from towpath.system.diagnostics import warn

DEFAULT_RUNS = 1000


@dataclass
class _Totals:
    """Of a flow's runs, or of a task's turns."""

    succeeded: int = 0
    by_retry: int = 0
    by_fallback: int = 0
    seconds: list[float] = field(default_factory=list)
    in_runs: int = 0
    critical_in: int = 0

    def add(self, seconds: float, has_succeeded: bool, rescue: str | None) -> None:
        self.seconds.append(seconds)
        self.succeeded += has_succeeded
        self.by_retry += has_succeeded and rescue == "retry"
        self.by_fallback += has_succeeded and rescue == "fallback"

    def figures(self) -> dict[str, Any]:
        count, ranked = len(self.seconds), sorted(self.seconds)
        shares = {
            "success_rate": self.succeeded,
            "rescued_by_retry": self.by_retry,
            "rescued_by_fallback": self.by_fallback,
        }
        return {
            "count": count,
            **{name: part / count if count else None for name, part in shares.items()},
            **{
                f"p{n}": ranked[math.ceil(count * n / 100) - 1] if count else None for n in (50, 95)
            },
        }


def stats_of(
    client: Client, flow: str, since: float | None, most_runs: int, most_tasks: float = math.inf
) -> dict[str, Any]:
    """Of its newest runs. It stops early once it has read `most_tasks` tasks."""
    ended = (
        it
        for status in ENDED
        for it in client.journal.runs.find(flow=flow, status=status, since=since, limit=most_runs)
    )
    own, tasks, cancelled = _Totals(), dict[str, _Totals](), 0
    for row in nlargest(most_runs, ended, key=lambda it: it.created_at):
        if row.status is RunStatus.CANCELLED:
            cancelled += 1
        elif (most_tasks := most_tasks - _add_run(client.reader_of(row), own, tasks)) <= 0:
            break
    return {
        "flow": flow,
        **own.figures(),
        "cancelled": cancelled,
        "tasks": [
            {"task": name, **it.figures(), "critical": it.critical_in / it.in_runs}
            for name, it in tasks.items()
        ],
    }


def _add_run(run: RunReader, own: _Totals, tasks: dict[str, _Totals]) -> int:
    """Gives how many tasks it has."""
    row = run.row
    try:
        timeline = run.new_tail().catch_up()
    except DamagedJournalError as error:
        warn(f"Run {row.id!r} is not counted. {error}")
        return 0
    if "fork" in timeline.settings:  # Part of its work, and of its time, is another run's.
        return len(timeline.trees)
    root = timeline.root
    counted = [tree for tree in root.descendants() if _is_counted(tree)]
    names = {tree: without_items(tree.task.name) for tree in counted}
    for tree in counted:
        attempts = attempts_of(tree.task)
        seconds = sum(
            ((it.ended_at or it.started_at) - it.started_at).total_seconds() for it in attempts
        )
        has_completed = tree.task.status is TaskStatus.COMPLETED
        tasks.setdefault(names[tree], _Totals()).add(seconds, has_completed, _rescue(tree))
    critical = {names[tree] for tree in critical_path(root) if tree in names}
    for name in set(names.values()):
        tasks[name].in_runs += 1
        tasks[name].critical_in += name in critical
    rescues = set(map(_rescue, counted))
    rescue = next((kind for kind in ("fallback", "retry") if kind in rescues), None)
    own.add(row.updated_at - row.created_at, row.status is RunStatus.SUCCEEDED, rescue)
    return len(timeline.trees)


def _is_counted(tree: TaskTree) -> bool:
    """It ran, and completed or gave up. A `for_each` is counted by its items."""
    task = tree.task
    has_given_up = task.status is TaskStatus.ABORTED and task.error is not None
    has_ended = has_given_up or task.status is TaskStatus.COMPLETED
    return has_ended and task.items is None and bool(task.history) and tree.is_shown


def _rescue(tree: TaskTree) -> str | None:
    task = tree.task
    if task.status is not TaskStatus.COMPLETED:
        return None
    if task.history[-1].stand_in is not None:
        return "fallback"
    return "retry" if has_had_trouble(task) else None
