"""The pages that are about many runs."""

from collections import Counter
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query, Request, Response
from pydantic import model_validator

from towpath.core.errors import DamagedJournalError
from towpath.core.names import is_storable
from towpath.core.status import ENDED, RunStatus
from towpath.engine.read.reader import RunReader
from towpath.flow import DEFAULT_NAMES
from towpath.journal.protocols import Journal, RunCount
from towpath.reports.report import shown_status
from towpath.reports.schedules import all_schedule_facts
from towpath.reports.stats import stats_of
from towpath.server.api import OwnClient
from towpath.server.listing import page_of_runs
from towpath.server.models import Name, RunFilter
from towpath.server.paths import Segment
from towpath.server.roles import Permission, needs
from towpath.server.studio.forms import input_fields
from towpath.server.studio.inbox import frame_of, inbox_of
from towpath.server.studio.rendering import page
from towpath.system.scheduler import moment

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
def runs_page(request: Request, client: OwnClient, wanted: Annotated[Filters, Query()]) -> Response:
    journal = client.journal
    now = journal.now()
    if wanted.within in _PERIODS:
        wanted.since = moment(now - _PERIODS[wanted.within])
    rows, cursor = page_of_runs(client, wanted)
    run_counts = journal.runs.count()
    return page(
        request,
        "runs.html",
        **frame_of(client),
        wanted=wanted,
        runs=[(run.row, shown_status(run), _cause(run)) for run in map(client.reader_of, rows)],
        next_cursor=cursor,
        flows=sorted({*client.releases.stable_flows(), *(it.flow for it in run_counts)}),
        counts=_by_status([it for it in run_counts if wanted.flow in (None, it.flow)]),
        statuses=list(RunStatus),
        ended=ENDED,
        now=now,
    )


@router.get("/start")
@needs(Permission.OPERATE)
def start_page(request: Request, client: OwnClient, flow: str | None = None) -> Response:
    flows = dict(
        sorted(client.releases.stable_flows().items(), key=lambda it: it[0] in DEFAULT_NAMES)
    )
    chosen = flow if flow in flows else next(iter(flows), None)
    fields = [] if chosen is None else input_fields(flows[chosen])
    return page(
        request, "start.html", **frame_of(client), flows=flows, chosen=chosen, fields=fields
    )


@router.get("/inbox")
def inbox_page(request: Request, client: OwnClient, cursor: Name | None = None) -> Response:
    return page(
        request, "inbox.html", **frame_of(client), inbox=inbox_of(client, cursor), cursor=cursor
    )


@router.get("/schedules")
def schedules_page(request: Request, client: OwnClient) -> Response:
    schedules = all_schedule_facts(client)
    return page(request, "schedules.html", **frame_of(client), schedules=schedules)


@router.get("/flows")
def flows_page(request: Request, client: OwnClient) -> Response:
    journal, at_hand = client.journal, client.releases.stable_flows()
    groups: dict[str, list[RunCount]] = {name: [] for name in at_hand}
    for count in journal.runs.count():
        groups.setdefault(count.flow, []).append(count)
    flows = [
        _summary(journal, name, groups[name]) | {"can_start": name in at_hand}
        for name in sorted(groups)
    ]
    return page(request, "flows.html", **frame_of(client), flows=flows)


@router.get("/flows/{name}")
def flow_page(request: Request, client: OwnClient, name: Segment) -> Response:
    journal, can_start = client.journal, name in client.releases.stable_flows()
    if not (can_start or (is_storable(name) and journal.runs.find(flow=name, limit=1))):
        raise HTTPException(404, f"There is no flow {name!r:.80}.")
    stats = stats_of(client, name, None, _RUNS_FOR_STATS, _TASKS_FOR_STATS)
    stats["tasks"].sort(key=lambda task: -task["p95"])
    return page(
        request, "flow.html", **frame_of(client), name=name, stats=stats, can_start=can_start
    )


def _cause(run: RunReader) -> str:
    try:
        failure = run.failure()
    except DamagedJournalError as error:  # It must not hide the other runs.
        return str(error)
    return "" if failure is None else str(failure)[:200]


def _by_status(run_counts: list[RunCount]) -> Counter[str]:
    counts = Counter[str]()
    for count in run_counts:
        counts[count.status] += count.runs
    return counts


def _summary(journal: Journal, name: str, run_counts: list[RunCount]) -> dict[str, Any]:
    counts = _by_status(run_counts)
    judged = counts[RunStatus.SUCCEEDED] + counts[RunStatus.FAILED]
    return {
        "name": name,
        "runs": counts.total(),
        "open": sum(count for status, count in counts.items() if status not in ENDED),
        "success_rate": counts[RunStatus.SUCCEEDED] / judged if judged else None,
        "recent": journal.runs.find(flow=name, limit=_RUNS_IN_A_STRIP)[::-1],
    }
