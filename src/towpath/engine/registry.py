"""The flows that an engine has, and which of them a run belongs to."""

from collections.abc import Iterable

from towpath.common.text import did_you_mean, listing
from towpath.core.errors import IncompatibleFlowError, InvalidFlowError
from towpath.core.events import RunStarted
from towpath.core.plan import DEFAULT_NAMES, Plan, names_in
from towpath.journal.protocols import FlowId
from towpath.runtime.flow import Flow
from towpath.runtime.opening.compatibility import FIX

_Traits = tuple[str | None, frozenset[str]]


class FlowRegistry:
    """Flows that were given no name share one, so their versions and tasks tell them apart."""

    def __init__(self, flows: Iterable[Flow]) -> None:
        self._flows: dict[str, dict[_Traits, Flow]] = {}
        self._by_schedule: dict[str, Flow] = {}
        for flow in flows:
            if self.add(flow) not in (None, flow):
                raise InvalidFlowError(
                    f"Two of the flows are called {flow._run_name!r}, and have the same version "
                    "and tasks. Give each its own name=..., so that a run is resumed by the "
                    "right one."
                )

    def add(self, flow: Flow) -> Flow | None:
        """Gives the flow that this one takes the place of."""
        check_flow(flow)
        alike, traits = self._flows.setdefault(flow._run_name, {}), _traits(flow)
        earlier, alike[traits] = alike.get(traits), flow
        return earlier

    def ids(self) -> list[FlowId]:
        flows = self._flows.copy().items()
        return sorted({(name, version or "") for name, alike in flows for version, _ in [*alike]})

    def versions_of(self, name: str) -> list[str]:
        return [version for its_name, version in self.ids() if its_name == name]

    def exactly(self, name: str, version: str) -> Flow:
        for (its_version, _), flow in reversed(self._flows.get(name, {}).items()):
            if (its_version or "") == version:
                return flow
        which = f"{name!r} with version={version!r}" if version else repr(name)
        raise IncompatibleFlowError(
            f"This engine has no flow {which}.{did_you_mean(name, self._flows)} Pass it in "
            "Engine(..., flows=[...])."
        )

    def add_scheduled(self, schedule: str, flow: Flow) -> None:
        self.add(flow)
        self._by_schedule[schedule] = flow

    def with_tasks(
        self, name: str, version: str | None, tasks: Iterable[str], schedule: str | None
    ) -> Flow | None:
        """Of those that have all these tasks: the schedule's own, or the closest or only one."""
        alike, wanted = self._flows.get(name, {}), (version or None, frozenset(tasks))
        able = {it: flow for it, flow in alike.items() if it[0] == wanted[0] and it[1] >= wanted[1]}
        own = self._by_schedule.get(schedule or "")
        if own is not None and own._run_name == name and _traits(own) in able:
            return own
        return next(iter(able.values())) if len(able) == 1 else able.get(wanted)

    def plan_at_hand(self, started: RunStarted, own: Flow | None) -> Plan | None:
        """Return the plan that would carry on a run, if there is one. `own` is the run's flow."""
        try:
            plan = (own or self.flow_of("", started))._plan
        except IncompatibleFlowError:
            return None
        return plan if plan.version == started.version else None

    def flow_of(self, run_id: str, started: RunStarted) -> Flow:
        alike = self._flows.get(started.flow)
        if not alike:
            raise IncompatibleFlowError(
                f"Run {run_id!r} is of the flow {started.flow!r}, and this engine has "
                f"{listing(self._flows) or 'no flows'}. Pass it in Engine(..., flows=[...])."
            )
        tasks = names_in(started.shape.load())
        if started.flow in DEFAULT_NAMES:
            schedule = started.settings.load().get("schedule")
            exact = self.with_tasks(started.flow, started.version, tasks, schedule)
        else:
            exact = alike.get((started.version, frozenset(tasks)))
        of_version = [flow for (version, _), flow in alike.items() if version == started.version]
        if exact is None and len(of_version) > 1:
            raise IncompatibleFlowError(
                f"This engine has {len(of_version)} flows called {started.flow!r}, and none has "
                f"the tasks of run {run_id!r}. Resume it with an engine that has only its flow."
            )
        flow = exact or (of_version or list(alike.values()))[-1]
        if doubt := doubt_about(flow._plan, started):
            raise IncompatibleFlowError(f"{doubt} {FIX}")
        return flow


def doubt_about(plan: Plan, started: RunStarted) -> str | None:
    """With no name to go by, a flow that has lost a task may be another flow altogether."""
    if started.flow not in DEFAULT_NAMES or started.version != plan.version:
        return None
    if not (lost := [name for name in names_in(started.shape.load()) if name not in plan.nodes]):
        return None
    return f"The run's flow has no name, and this one lacks its {listing(lost)}, so may be another."


def _traits(flow: Flow) -> _Traits:
    return flow._plan.version, frozenset(flow._plan.nodes)


def check_flow(flow: object) -> None:
    if not isinstance(flow, Flow):
        fix = " Call .compile() on it." if hasattr(flow, "compile") else ""
        raise TypeError(f"Expected a DAG or a compiled graph, not {flow!r:.80}.{fix}")
