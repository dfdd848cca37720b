"""The pages that are about many runs."""

from collections import Counter
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query, Request, Response
from pydantic import model_validator

from towpath.core.errors import DamagedJournalError
from towpath.core.names import is_storable
from towpath.core.plan import DEFAULT_NAMES
from towpath.core.status import ENDED, RunStatus
from towpath.engine.read.results import failure_of
from towpath.journal.log.reader import ThreadReader
from towpath.journal.protocols import Journal, RunCount, RunRow
from towpath.reports.report import shown_status
from towpath.reports.schedules import schedule_facts
from towpath.reports.stats import stats_of
from towpath.server.api import OwnEngine
from towpath.server.listing import flows_at_hand, page_of_runs
from towpath.server.models import Name, RunFilter
from towpath.server.paths import Segment
from towpath.server.studio.forms import input_fields
from towpath.server.studio.inbox import frame_of, inbox_of
from towpath.server.studio.rendering import page
from towpath.system.clock import moment

router = APIRouter(include_in_schema=False)

_PERIODS = {"1h": 3600, "24h": 86_400, "7d": 7 * 86_400, "30d": 30 * 86_400}
_RUNS_IN_A_STRIP = 30
_RUNS_FOR_STATS, _TASKS_FOR_STATS = 200, 10_000


class Filters(RunFilter, extra="ignore"):
    within: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, given: dict[str, Any]) -> dict[str, Any]:
        """A form sends its empty fields too."""
        return {
            key: it.strip() if key == "search" else it
            for key, it in given.items()
            if str(it).strip()
        }


@router.get("/")
@router.get("/runs")
def runs_page(request: Request, engine: OwnEngine, wanted: Annotated[Filters, Query()]) -> Response:
    journal = engine._leases.journal
    now = journal.clock._timestamp()
    if wanted.within in _PERIODS:
        wanted.since = moment(now - _PERIODS[wanted.within])
    rows, cursor = page_of_runs(engine, wanted)
    census = journal.runs.count()
    return page(
        request,
        "runs.html",
        **frame_of(engine),
        wanted=wanted,
        runs=[(row, shown_status(engine._leases, row), _cause(journal, row)) for row in rows],
        next_cursor=cursor,
        flows=sorted({*flows_at_hand(engine), *(it.flow for it in census)}),
        counts=_by_status([it for it in census if wanted.flow in (None, it.flow)]),
        statuses=list(RunStatus),
        ended=ENDED,
        now=now,
    )


@router.get("/start")
def start_page(request: Request, engine: OwnEngine, flow: str | None = None) -> Response:
    flows = dict(sorted(flows_at_hand(engine).items(), key=lambda it: it[0] in DEFAULT_NAMES))
    chosen = flow if flow in flows else next(iter(flows), None)
    fields = [] if chosen is None else input_fields(flows[chosen])
    return page(
        request, "start.html", **frame_of(engine), flows=flows, chosen=chosen, fields=fields
    )


@router.get("/inbox")
def inbox_page(request: Request, engine: OwnEngine, cursor: Name | None = None) -> Response:
    return page(
        request, "inbox.html", **frame_of(engine), inbox=inbox_of(engine, cursor), cursor=cursor
    )


@router.get("/schedules")
def schedules_page(request: Request, engine: OwnEngine) -> Response:
    schedules = [*map(schedule_facts, engine.schedules().values())]
    return page(request, "schedules.html", **frame_of(engine), schedules=schedules)


@router.get("/flows")
def flows_page(request: Request, engine: OwnEngine) -> Response:
    journal, at_hand = engine._leases.journal, flows_at_hand(engine)
    groups: dict[str, list[RunCount]] = {name: [] for name in at_hand}
    for headcount in journal.runs.count():
        groups.setdefault(headcount.flow, []).append(headcount)
    flows = [
        _summary(journal, name, groups[name]) | {"can_start": name in at_hand}
        for name in sorted(groups)
    ]
    return page(request, "flows.html", **frame_of(engine), flows=flows)


@router.get("/flows/{name}")
def flow_page(request: Request, engine: OwnEngine, name: Segment) -> Response:
    journal, can_start = engine._leases.journal, name in flows_at_hand(engine)
    if not (can_start or (is_storable(name) and journal.runs.find(flow=name, limit=1))):
        raise HTTPException(404, f"There is no flow {name!r:.80}.")
    stats = stats_of(journal, name, None, _RUNS_FOR_STATS, _TASKS_FOR_STATS)
    stats["tasks"].sort(key=lambda task: -task["p95"])
    return page(
        request, "flow.html", **frame_of(engine), name=name, stats=stats, can_start=can_start
    )


def _cause(journal: Journal, row: RunRow) -> str:
    try:
        failure = failure_of(ThreadReader(journal, row.thread), row)
    except DamagedJournalError as error:  # It must not hide the other runs.
        return str(error)
    return "" if failure is None else str(failure)[:200]


def _by_status(census: list[RunCount]) -> Counter[str]:
    counts = Counter[str]()
    for headcount in census:
        counts[headcount.status] += headcount.runs
    return counts


def _summary(journal: Journal, name: str, census: list[RunCount]) -> dict[str, Any]:
    counts = _by_status(census)
    judged = counts[RunStatus.SUCCEEDED] + counts[RunStatus.FAILED]
    return {
        "name": name,
        "runs": counts.total(),
        "open": sum(count for status, count in counts.items() if status not in ENDED),
        "success_rate": counts[RunStatus.SUCCEEDED] / judged if judged else None,
        "recent": journal.runs.find(flow=name, limit=_RUNS_IN_A_STRIP)[::-1],
    }
