"""How long a DAG's run may still take, by the estimates that order its tasks."""

from towpath.core.forecast import Cost, costs_of, ranks_of
from towpath.core.plan import DEFAULT_CONCURRENCY
from towpath.core.status import SETTLED, TaskStatus
from towpath.engine.timeline import Branch, Timeline
from towpath.journal.base import ROOT, Journal
from towpath.journal.durations import learned_durations


def seconds_left(timeline: Timeline, journal: Journal, flow_name: str) -> float | None:
    """The longest path that is left, or the work that is left over the slots, if that is more."""
    flow = timeline.flows.get(ROOT)
    if flow is None or not flow.is_dag:
        return None
    upstream, learned = flow.shape["tasks"], learned_durations(journal, flow_name).get("", {})
    if (costs := costs_of(upstream, learned, flow.shape.get("estimates", {}))) is None:
        return None
    slots = flow.shape.get("slots", DEFAULT_CONCURRENCY)
    slots = timeline.settings.get("config", {}).get("max_concurrency", slots)
    now = journal.clock._timestamp()
    spans, work = {}, 0.0
    for name, cost in costs.items():
        left = _left_of(flow.current.get((name, None)), cost, now)
        spans[name] = left.span(slots)
        work += left.seconds * left.items
    return max([work / slots, *ranks_of(upstream, spans).values()])


def _left_of(branch: Branch | None, cost: Cost, now: float) -> Cost:
    if branch is None:
        return cost
    task = branch.task
    if task.status in SETTLED:
        return Cost(0.0)
    if task.items is not None:
        done = sum(item.task.status in SETTLED for item in branch.children)
        return Cost(cost.seconds, task.items - done)
    if task.status is TaskStatus.RUNNING and task.history:
        return Cost(max(cost.seconds - (now - task.history[-1].started_at.timestamp()), 0.0))
    return cost
