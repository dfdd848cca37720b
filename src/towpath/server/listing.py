"""Lists of runs and of flows, which the API and Studio share."""

from typing import Any

from towpath.core.errors import InvalidInputError
from towpath.engine.engine import Engine
from towpath.engine.releases import release_of
from towpath.journal.protocols import RunRow
from towpath.runtime.flow import Flow
from towpath.server.errors import FieldError
from towpath.server.models import RunFilter


def page_of_runs(engine: Engine, wanted: RunFilter) -> tuple[list[RunRow], str | None]:
    """And the cursor of the next page. Runs that are added meanwhile shift nothing."""
    journal = engine._leases.journal
    if wanted.cursor is not None and not journal.runs.find(id=wanted.cursor):
        problem = "It is no page's, or its run has been pruned. Begin again without it."
        raise FieldError("cursor", InvalidInputError(problem))
    rows = journal.runs.find(
        flow=wanted.flow,
        status=wanted.status,
        thread=wanted.thread,
        search=wanted.search,
        since=wanted.since.timestamp() if wanted.since else None,
        until=wanted.until.timestamp() if wanted.until else None,
        older_than=wanted.cursor,
        limit=wanted.limit + 1,
    )
    return rows[: wanted.limit], rows[-2].id if len(rows) > wanted.limit else None


def flows_at_hand(engine: Engine) -> dict[str, Flow]:
    """By name, each in its released version or else in its last."""
    flows = {name: engine._flows.exactly(name, version) for name, version in engine._flows.ids()}
    for name in flows:
        release = release_of(engine._leases.journal, name)
        if release is not None and release.stable in engine._flows.versions_of(name):
            flows[name] = engine._flows.exactly(name, release.stable)
    return flows


def inputs_of(flow: Flow) -> list[dict[str, Any]]:
    types = flow._plan.input_types()
    return [
        {"name": name, "type": types.get(name), "required": spec.needed_by is not None}
        for name, spec in flow._plan.inputs.items()
    ]
