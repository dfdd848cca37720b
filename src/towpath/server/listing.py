"""Lists of runs and of flows, which the API and Studio share."""

from typing import Any

from towpath.core.errors import InvalidInputError
from towpath.engine.client import Client
from towpath.flow import Flow, plan_of
from towpath.journal.protocols import RunRow
from towpath.server.errors import FieldError
from towpath.server.models import RunFilter


def page_of_runs(client: Client, wanted: RunFilter) -> tuple[list[RunRow], str | None]:
    """Return a page of runs and the next one's cursor. Runs added meanwhile shift nothing."""
    journal = client.journal
    if wanted.cursor is not None and not journal.runs.find(id=wanted.cursor):
        problem = "It is no page's, or its run has been pruned. Begin again without it."
        raise FieldError("cursor", InvalidInputError(problem))
    rows = journal.runs.find(
        flow=wanted.flow,
        status=wanted.status,
        shown_thread=wanted.thread,
        search=wanted.search,
        since=wanted.since.timestamp() if wanted.since else None,
        until=wanted.until.timestamp() if wanted.until else None,
        older_than=wanted.cursor,
        limit=wanted.limit + 1,
    )
    return rows[: wanted.limit], rows[-2].id if len(rows) > wanted.limit else None


def inputs_of(flow: Flow) -> list[dict[str, Any]]:
    types = dict(plan_of(flow).shape.scalar_types)
    return [
        {"name": name, "type": types.get(name), "required": spec.needed_by is not None}
        for name, spec in plan_of(flow).inputs.items()
    ]
