"""The HTTP API. Each route is one call of `Engine` or `Run`, and its docstring is its summary."""

from typing import Annotated
from urllib.parse import quote, unquote

from fastapi import APIRouter, Depends, Header, Query, Request, Response
from fastapi.security import HTTPBearer
from sse_starlette import EventSourceResponse

from towpath.common.text import did_you_mean, listing
from towpath.core.errors import (
    InvalidInputError,
    LimitError,
    SerializationError,
    UnknownInterruptError,
)
from towpath.core.names import is_storable
from towpath.core.status import ENDED
from towpath.engine.engine import Engine
from towpath.engine.forks.fork import UnknownPointError
from towpath.engine.run import Run
from towpath.engine.schedules.handle import ScheduleHandle
from towpath.engine.schedules.schedule import stored_schedule
from towpath.reports.inputs import typed_input, typed_update
from towpath.reports.report import Report, event_as_json, row_as_json, shown_status
from towpath.reports.schedules import schedule_facts
from towpath.server import models
from towpath.server.errors import about, as_json
from towpath.server.listing import flows_at_hand, inputs_of, page_of_runs
from towpath.server.paths import Segment

BEARER = Depends(HTTPBearer(auto_error=False))  # For the document. `Access` does the checking.

_POSITION = r"^[0-9]{1,18}(\.[0-9]{1,18})?$"

router = APIRouter(
    prefix="/api",
    dependencies=[BEARER],
    responses={status: {"model": models.Problem} for status in ("4XX", 422, 503)},
    generate_unique_id_function=lambda route: route.name,
)


async def _engine(request: Request) -> Engine:
    engine: Engine = request.app.state.engine
    return engine


OwnEngine = Annotated[Engine, Depends(_engine)]


def _run(engine: OwnEngine, id: Segment) -> Run:
    return engine.get(id)


OwnRun = Annotated[Run, Depends(_run)]


def who(request: Request, action: models.Action | None) -> str:
    """With a shared token nobody's name is proven, so the last resort is where it came from."""
    name = unquote(request.cookies.get("towpath_user", ""))[:100].strip()
    place = request.client.host if request.client else "unknown"
    anonymous = f"{'api' if 'authorization' in request.headers else 'studio'}@{place}"
    given = request.state.user or (action and action.by)
    return given or (name if name and is_storable(name) else anonymous)


@router.get("/flows", response_model=list[models.FlowInfo])
def list_flows(engine: OwnEngine) -> Response:
    """The flows that this server has, and those that have runs in its journal."""
    at_hand = flows_at_hand(engine)
    names = sorted({*at_hand, *(it.flow for it in engine._leases.journal.runs.count())})
    return as_json(
        [
            {
                "name": name,
                "versions": [*filter(None, engine._flows.versions_of(name))],
                "can_start": name in at_hand,
                "inputs": inputs_of(at_hand[name]) if name in at_hand else [],
            }
            for name in names
        ]
    )


@router.post("/runs", status_code=201, response_model=models.RunSummary)
def start_run(request: Request, engine: OwnEngine, body: models.Start) -> Response:
    """Queue a run for a worker."""
    with about("flow"):
        if body.flow not in (known := flows_at_hand(engine)):
            fix = f" It has {listing(known)}." if known else " Start it with an APP."
            raise InvalidInputError(
                f"This server has no flow {body.flow!r}.{did_you_mean(body.flow, known) or fix}"
            )
        flow, id = engine._chosen(body.flow, body.id)
    with about("input"):
        input = typed_input(flow._plan, body.input) if isinstance(body.input, dict) else body.input
        engine._submit(
            flow, input, id, body.thread, None, {"is_relayed": True}, by=who(request, body)
        )
    return _created(request, engine.get(id))


@router.get("/runs", response_model=models.RunPage)
def list_runs(engine: OwnEngine, wanted: Annotated[models.RunFilter, Query()]) -> Response:
    """The runs that match, newest first."""
    rows, cursor = page_of_runs(engine, wanted)
    runs = [row_as_json(row, shown_status(engine._leases, row)) for row in rows]
    return as_json({"runs": runs, "next_cursor": cursor})


@router.get("/runs/{id}", response_model=models.RunDetail)
def get_run(run: OwnRun) -> Response:
    """A run with its tasks, questions, effects and logs."""
    return as_json(Report.of(run).as_json())


@router.get("/runs/{id}/history", response_model=models.HistoryPage)
def get_history(
    request: Request,
    run: OwnRun,
    after: Annotated[int, Query(ge=0)] = 0,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 1000,
) -> Response:
    """A run's events, oldest first, with what each step changed."""
    events = request.app.state.followers.events(run, after, limit + 1)
    next_after = events[-2].seq if len(events) > limit else None
    return as_json({"events": [*map(event_as_json, events[:limit])], "next_after": next_after})


@router.get(
    "/runs/{id}/events",
    response_class=EventSourceResponse,
    responses={
        200: {"content": {"text/event-stream": {}}},
        204: {"description": "Nothing more will come."},
    },
)
def stream_events(
    request: Request,
    run: OwnRun,
    last_event_id: Annotated[str | None, Header(pattern=_POSITION)] = None,
    after: Annotated[str, Query(pattern=_POSITION, description="As Last-Event-ID.")] = "0",
    follow: Annotated[bool, Query(description="If false, it ends with what there is.")] = True,
) -> Response:
    """A run's events, tokens and custom chunks as server-sent events, until it has ended."""
    row, (seq, _, chunk) = run._row(), (last_event_id or after).partition(".")
    if row.status in ENDED and int(seq) >= row.last_seq:
        return Response(status_code=204)  # Which stops a browser from coming back.
    return EventSourceResponse(
        request.app.state.feeds.stream(row, (int(seq), int(chunk or 0)), follow), sep="\n"
    )


@router.post("/runs/{id}/answer", response_model=models.RunSummary)
def answer_question(request: Request, run: OwnRun, body: models.Answer) -> Response:
    """Answer a question, once."""
    is_unclear = body.question is None and len(run.questions) > 1
    with about("question" if is_unclear else "value"), about("question", UnknownInterruptError):
        return _summary(run.answer(body.value, body.question, by=who(request, body)))


@router.post("/runs/{id}/cancel", response_model=models.RunSummary)
def cancel_run(request: Request, run: OwnRun, body: models.Cancel | None = None) -> Response:
    """Cancel a run. A worker undoes its effects."""
    return _summary(run.cancel(by=who(request, body), reason=body.reason if body else None))


@router.post("/runs/{id}/retry", response_model=models.RunSummary)
def retry_run(request: Request, run: OwnRun, body: models.Retry | None = None) -> Response:
    """Make a failed run's failed tasks, or just one, due again."""
    return _summary(run.retry(body.task if body else None, by=who(request, body)))


@router.post("/runs/{id}/resolve", response_model=models.RunSummary)
def resolve_effect(request: Request, run: OwnRun, body: models.Resolve) -> Response:
    """Say whether an effect in doubt, or a failed compensation, has happened."""
    is_stray = body.result is not None and not body.done
    with about("result" if is_stray else "key"), about("result", SerializationError, LimitError):
        return _summary(
            run.resolve(body.key, done=body.done, result=body.result, by=who(request, body))
        )


@router.post("/runs/{id}/fork", status_code=201, response_model=models.RunSummary)
def fork_run(request: Request, run: OwnRun, body: models.Fork | None = None) -> Response:
    """Queue a new run that goes on from an earlier point of this one."""
    body = body or models.Fork.model_validate({})
    shape = run._reader.start_of(run._row()).shape.load()
    with about("update"), about("at", UnknownPointError):
        update = typed_update(shape, body.update or {})
        fork = run.fork(
            body.at,
            update,
            id=body.id,
            repeat_effects=body.repeat_effects,
            by=who(request, body),
        )
    return _created(request, fork)


@router.get("/schedules", response_model=list[models.ScheduleInfo])
def list_schedules(engine: OwnEngine) -> Response:
    """The schedules, with their next times."""
    return as_json([*map(schedule_facts, engine.schedules().values())])


@router.post("/schedules/{name}/trigger", status_code=202, response_model=models.Triggered)
def trigger_schedule(
    request: Request, engine: OwnEngine, name: Segment, body: models.Action | None = None
) -> Response:
    """Have a worker make one run now."""
    return as_json({"id": _schedule(engine, name).trigger(by=who(request, body))}, 202)


@router.post("/schedules/{name}/pause", response_model=models.ScheduleInfo)
def pause_schedule(
    request: Request, engine: OwnEngine, name: Segment, body: models.Action | None = None
) -> Response:
    """Make no runs until it is resumed."""
    return as_json(schedule_facts(_schedule(engine, name).pause(by=who(request, body))))


@router.post("/schedules/{name}/resume", response_model=models.ScheduleInfo)
def resume_schedule(
    request: Request, engine: OwnEngine, name: Segment, body: models.Action | None = None
) -> Response:
    """Go on from now. The ticks of the pause are left out."""
    return as_json(schedule_facts(_schedule(engine, name).resume(by=who(request, body))))


def _schedule(engine: Engine, name: str) -> ScheduleHandle:
    return ScheduleHandle(engine, stored_schedule(engine._leases.journal, name).name)


def _summary(run: Run, status: int = 200) -> Response:
    row = run._row()
    return as_json(row_as_json(row, shown_status(run._engine._leases, row)), status)


def _created(request: Request, run: Run) -> Response:
    response = _summary(run, 201)
    response.headers["location"] = (
        f"{quote(request.scope.get('root_path', ''))}/api/runs/{quote(run.id, safe='')}"
    )
    return response
