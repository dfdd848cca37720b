"""Lists of runs and of flows, which the API and Studio share."""

from typing import Any

from towpath.core.errors import InvalidInputError
from towpath.core.status import INTERRUPTED, RunStatus
from towpath.engine.client import Client
from towpath.flow import Flow, plan_of
from towpath.journal.protocols import RunQuery, RunRow
from towpath.server.errors import FieldError
from towpath.server.models import RunFilter


def page_of_runs(client: Client, wanted: RunFilter) -> tuple[list[RunRow], str | None]:
    """Return a page of runs and the next one's cursor. Runs added meanwhile shift nothing."""
    check_cursor(client, wanted.cursor)
    query, is_interrupted = query_of(wanted), wanted.interrupted
    if isinstance(wanted.status, RunStatus):
        query["status"] = wanted.status
    elif wanted.status == INTERRUPTED:
        if is_interrupted is False:
            return [], None
        is_interrupted = True
    query["older_than"] = wanted.cursor
    rows = client.find(wanted.limit + 1, is_interrupted, **query)
    return rows[: wanted.limit], rows[-2].id if len(rows) > wanted.limit else None


def query_of(wanted: RunFilter) -> RunQuery:
    """Return the filters for the index of runs, without those for the status and the page."""
    return RunQuery(
        flow=wanted.flow,
        shown_thread=wanted.thread,
        search=wanted.search,
        since=wanted.since.timestamp() if wanted.since else None,
        until=wanted.until.timestamp() if wanted.until else None,
    )


def check_cursor(client: Client, cursor: str | None) -> None:
    """Refuse a page's cursor unless it is the id of a run."""
    if cursor is not None and not client.journal.runs.find(id=cursor):
        problem = "It is no page's, or its run has been pruned. Begin again without it."
        raise FieldError("cursor", InvalidInputError(problem))


def inputs_of(flow: Flow) -> list[dict[str, Any]]:
    types = dict(plan_of(flow).shape.scalar_types)
    return [
        {"name": name, "type": types.get(name), "required": spec.needed_by is not None}
        for name, spec in plan_of(flow).inputs.items()
    ]
