"""Whether the flow at hand can carry on a run that another copy of it began."""

from collections.abc import Iterable

from towpath.core.dag_plan import DagPlan
from towpath.core.errors import IncompatibleFlowError
from towpath.core.events import Event, RunStarted, TaskCompleted
from towpath.core.names import listing
from towpath.core.plan import Plan
from towpath.execution.reports import warn


def check_can_carry_on(plan: Plan, started: RunStarted) -> None:
    if started.rule != plan.rule_name:
        raise IncompatibleFlowError(
            f"The run was begun by {started.flow!r}, which is another kind of flow than "
            f"{plan.name!r}. Resume it with the flow that began it."
        )
    if started.version != plan.version:
        raise IncompatibleFlowError(
            f"The run began on {started.flow!r} with version={started.version!r}, and this one "
            f"has version={plan.version!r}. Resume it with that version, or start a new run."
        )
    if isinstance(plan, DagPlan) and (missing := plan.missing_inputs(started.input)):
        raise IncompatibleFlowError(
            f"{plan.name!r} now needs the input {listing(missing)}, which the run was not given. "
            "Give the parameter a default, or start a new run."
        )


def warn_of_rewiring(plan: Plan, started: RunStarted, events: Iterable[Event]) -> None:
    if not isinstance(plan, DagPlan):
        return
    before = started.shape.load()["tasks"]
    done = dict.fromkeys(event.name for event in events if isinstance(event, TaskCompleted))
    now = {name: list(plan.nodes[name].upstream) for name in done}
    if rewired := [name for name in done if before.get(name, now[name]) != now[name]]:
        warn(
            f"The dependencies of {listing(rewired)} have changed, and the results from before "
            "are kept. To compute them again, start a new run."
        )
