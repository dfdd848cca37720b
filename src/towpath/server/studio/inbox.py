"""What waits for a person."""

import math
from dataclasses import dataclass, field
from typing import Any

from towpath.core.status import RunStatus
from towpath.engine.engine import Engine
from towpath.engine.records import EffectInfo, Question
from towpath.engine.run import Run

_RUNS_A_PAGE = 50
_MOST_COUNTED = 100


@dataclass
class Inbox:
    questions: list[tuple[Run, Question]] = field(default_factory=list)
    effects: list[tuple[Run, EffectInfo]] = field(default_factory=list)
    at_breakpoints: list[Run] = field(default_factory=list)
    next_cursor: str | None = None


def inbox_of(engine: Engine, cursor: str | None) -> Inbox:
    """The runs that are at work are on the first page, since one task may ask while others run."""
    journal, inbox = engine._keeper.journal, Inbox()
    limit = _RUNS_A_PAGE + 1
    resting = [
        *journal.runs(may_ask=True, older_than=cursor, limit=limit),
        *journal.runs(status=RunStatus.NEEDS_ATTENTION, older_than=cursor, limit=limit),
    ]
    resting.sort(key=lambda row: -row.created_at)
    if len(resting) > _RUNS_A_PAGE:
        inbox.next_cursor = resting[_RUNS_A_PAGE - 1].id
    working = [] if cursor else [row for row, _ in journal.at_work()]
    for row in {it.id: it for it in (*resting[:_RUNS_A_PAGE], *working)}.values():
        run = Run(engine, row)
        questions = run.questions
        inbox.questions += ((run, question) for question in questions)
        if not row.may_ask:
            inbox.effects += ((run, effect) for effect in run.effects if effect.needs_attention)
        elif row.status is RunStatus.WAITING and not questions and row.wake_at is None:
            inbox.at_breakpoints.append(run)
    inbox.questions.sort(key=lambda it: it[1].deadline.timestamp() if it[1].deadline else math.inf)
    return inbox


def frame_of(engine: Engine) -> dict[str, Any]:
    """What the frame around every page shows."""
    journal = engine._keeper.journal
    asking = journal.runs(may_ask=True, limit=_MOST_COUNTED)
    stuck = journal.runs(status=RunStatus.NEEDS_ATTENTION, limit=_MOST_COUNTED)
    count = len(stuck) + sum(row.status is RunStatus.WAITING for row in asking)
    return {"inbox_count": "99+" if count >= _MOST_COUNTED else count, "journal": journal.name}
