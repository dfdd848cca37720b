"""The task that a run's page shows in full."""

import math
from dataclasses import dataclass
from heapq import nsmallest
from itertools import groupby

from towpath.common.text import printable
from towpath.core.task import without_items
from towpath.engine.read.output import chunks_of
from towpath.engine.read.timeline import Branch, is_shown
from towpath.engine.records import EffectInfo, LogLine
from towpath.reports.pictures import status_of, urgency
from towpath.reports.report import Report, has_had_trouble
from towpath.server.studio.previews import preview_of

_MOST_TURNS, _MOST_CHUNKS, _MOST_EFFECTS = 16, 200, 50


@dataclass
class Selection:
    branch: Branch
    turns: list[Branch]  # Other tasks of its node: items, Sends, or those of other steps.
    all_turns: int
    logs: list[LogLine]
    effects: list[EffectInfo]
    output: list[tuple[int, str]]  # What it has streamed, by attempt.


def chosen_branch(report: Report, name: str | None, turn: int | None) -> Branch | None:
    """By its number, its name or its node's. By default, the one that most needs a look."""
    timeline = report.timeline
    if turn is not None and turn < len(timeline.branches):
        return timeline.branches[turn]
    if name is None and report.error is not None and report.error.task in timeline.by_name:
        return timeline.by_name[report.error.task]
    if name is None:
        begun = [it for it in timeline.branches if it.task.history and is_shown(it.task)]
        return _most_telling(begun or [it for it in timeline.branches[:1] if is_shown(it.task)])
    alike = [
        it
        for it in timeline.branches
        if name in (it.task.name, printable(without_items(it.task.name)))
    ]
    return _most_telling([it for it in alike if it.task.items is None] or alike)


def selection_of(report: Report, branch: Branch, effects: list[EffectInfo]) -> Selection:
    name, path = branch.task.name, without_items(branch.task.name)
    alike = [it for it in report.timeline.branches if without_items(it.task.name) == path]
    first = branch.starts[0] if branch.starts else math.inf
    later = (
        it.starts[0] for it in alike if it.task.name == name and it.starts and it.starts[0] > first
    )
    end = min(later, default=math.inf)  # A node of a graph has this name in each of its steps.
    chunks = [
        it
        for it in chunks_of(report.run._journal, report.row.id)
        if it.task == name and first <= it.seq < end
    ]
    output = []
    for (attempt, kind), group in groupby(chunks, lambda it: (it.attempt, it.kind)):
        if kind == "token":
            output.append((attempt, "".join(it.data.get("text", "") for it in group)))
        else:
            output += (
                (attempt, preview_of(it.data, 500).text) for it in list(group)[-_MOST_CHUNKS:]
            )
    shown = nsmallest(_MOST_TURNS, alike, key=lambda it: (it is not branch, _rank(it)))
    return Selection(
        branch,
        sorted(shown, key=lambda it: it.number) if len(alike) > 1 else [],
        len(alike),
        [line for line in report.run.logs if line.task == name and first <= line._seq < end],
        [effect for effect in effects if effect.task == name][:_MOST_EFFECTS],
        output[-_MOST_CHUNKS:],
    )


def _most_telling(branches: list[Branch]) -> Branch | None:
    return min(reversed(branches), key=_rank, default=None)


def _rank(branch: Branch) -> tuple[int, bool]:
    return urgency(status_of(branch.task)), not has_had_trouble(branch.task)
