"""A run's critical path: from the task that ended last, back through what each one waited for."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from towpath.core.status import TaskStatus
from towpath.engine.read.timeline import Branch, FlowRun
from towpath.reports.report import attempts_of

_NEVER = -math.inf


def critical_path(holder: Branch) -> set[Branch]:
    """It holds the tasks around its tasks too. One that is still going counts as the latest."""
    path: set[Branch] = set()
    for branch in _inside(holder):
        path.add(branch)
        if branch.children:
            path |= critical_path(branch)
    return path


def _inside(holder: Branch) -> Iterator[Branch]:
    if holder.task.items is not None:
        yield from _latest(holder.children)
        return
    by_flow: dict[FlowRun | None, list[Branch]] = {}
    for child in holder.children:
        by_flow.setdefault(child.flow, []).append(child)
    chains = (
        _of_dag(it, flow) if flow and flow.is_dag else _of_steps(it) for flow, it in by_flow.items()
    )
    until = math.inf  # A task may call several flows, side by side or in turn.
    for chain in sorted(filter(None, chains), key=lambda it: -_end(it[-1])):
        if _end(chain[-1]) <= until:
            until = attempts_of(chain[0].task)[0].started_at.timestamp()
            yield from chain


def _of_steps(branches: Sequence[Branch]) -> list[Branch]:
    steps = groupby(branches, lambda it: it.checkpoint)
    return [last for _, tasks in steps for last in _latest(tasks)]


def _of_dag(branches: Sequence[Branch], flow: FlowRun) -> list[Branch]:
    by_name = {branch.key[0]: branch for branch in branches}
    waited_for: dict[Branch, list[Branch]] = {}
    for name, needs in flow.shape["tasks"].items():  # Each comes after all that it needs.
        before = [by_name[it] for it in needs if it in by_name]
        # A task that never ran passes on what it had waited for.
        before += [it for each in before if _end(each) == _NEVER for it in waited_for[each]]
        if (branch := by_name.get(name)) is not None:
            start = branch.starts[-1] if branch.starts else math.inf
            waited_for[branch] = _latest(it for it in before if _had_ended(it, start))
    chain = _latest(branches)
    while chain and waited_for.get(chain[-1]):
        chain += waited_for[chain[-1]]
    return chain[::-1]


def _had_ended(branch: Branch, seq: float) -> bool:
    """A join does not wait for the losers of its race."""
    if branch.completion is not None:
        return branch.completion < seq
    return branch.task.status is TaskStatus.ABORTED


def _latest(branches: Iterable[Branch]) -> list[Branch]:
    """One, or none if none has run. A task that was cancelled held nothing up, unless all were."""
    ran = (branch for branch in branches if _end(branch) != _NEVER)
    last = max(
        ran, key=lambda it: (it.task.status is not TaskStatus.CANCELLED, _end(it)), default=None
    )
    return [] if last is None else [last]


def _end(branch: Branch) -> float:
    if not branch.task.history:
        return _NEVER
    if branch.task.status in (TaskStatus.RUNNING, TaskStatus.WAITING):
        return math.inf
    attempt = branch.task.history[-1]
    return (attempt.ended_at or attempt.started_at).timestamp()
