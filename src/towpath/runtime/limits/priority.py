"""What a DAG's machine orders its ready tasks by."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING

from towpath.core.dag.plan import DagPlan
from towpath.core.plan import Plan
from towpath.core.task import without_items

if TYPE_CHECKING:
    from towpath.runtime.context import FlowContext


def ranker(flow: "FlowContext", plan: Plan, slots: int) -> Callable[[], Mapping[str, float]] | None:
    """None if no task will ever queue. The journal is read now, since the machine may not."""
    if not isinstance(plan, DagPlan) or len(plan.nodes) < 2 or plan.most_at_once <= slots:
        return None
    parent = flow.parent
    root = flow if parent is None else parent.holders()[-1].flow
    if flow.recorder is None or root.recorder is None:
        return partial(plan.ranks, {}, slots)
    if root.learned is None:
        from towpath.journal.log.durations import learned_durations

        name = plan.name if parent is None else root.machine.plan.name
        root.learned = learned_durations(root.recorder.reader.journal, name)
    path = "" if parent is None else without_items(parent.path)
    return partial(plan.ranks, root.learned.get(path, {}), slots)
