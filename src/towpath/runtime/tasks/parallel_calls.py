"""Several calls within one task, at once, each recorded and each with questions of its own."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from towpath.common.hashing import digest
from towpath.core.dag.plan import DagNode, DagPlan
from towpath.core.policies.limits import DEFAULT_LIMITS
from towpath.core.task import TaskState
from towpath.runtime.context import CALL_MARK
from towpath.runtime.drivers import sync_driver
from towpath.runtime.drivers.maybe_async import MaybeAsync, aresolve, resolve
from towpath.runtime.flow import arun, calling_attempt
from towpath.runtime.opening.nested import session_inside
from towpath.runtime.options import RunOptions
from towpath.runtime.result import output_of
from towpath.runtime.streaming.emitter import StreamEmitter
from towpath.runtime.task_config import task_metadata
from towpath.runtime.tasks.attempt import Attempt

Job = Callable[[], MaybeAsync[Any]]


def side_by_side(jobs: Mapping[str, Job], identity: str, is_async: bool) -> MaybeAsync[list[Any]]:
    """They are a DAG that no stream shows. A rerun keeps results if `identity` is the same."""
    holder = calling_attempt()
    nodes = {
        name: DagNode(name=name, metadata={} if holder is None else task_metadata(holder))
        for name in jobs
    }
    for name, node in nodes.items():
        if is_async:
            node.arun = partial(_arun, jobs[name])
        else:
            node.run = partial(_run, jobs[name])
    limits = DEFAULT_LIMITS if holder is None else holder.flow.machine.plan.limits
    plan = DagPlan(
        name="calls", nodes=nodes, order=[*nodes], version=None, inputs={}, limits=limits
    )
    options = RunOptions.within(holder, _Silent)
    options.subscriptions = () if holder is None else holder.flow.options.subscriptions
    kind = CALL_MARK + digest(identity.encode(errors="replace"), 8).hex()
    session = session_inside(plan, {}, options, kind)
    results = (yield arun(session)) if is_async else output_of(sync_driver.run(session))
    return [results[name] for name in jobs]


def _run(job: Job, attempt: Attempt) -> Any:
    return _kept(resolve(job(), attempt), attempt)


async def _arun(job: Job, attempt: Attempt) -> Any:
    return _kept(await aresolve(job()), attempt)


def _kept(result: Any, attempt: Attempt) -> Any:
    if (codec := attempt.flow.codec) is not None:
        attempt.stored = codec.store(result, f"the result of {attempt.path!r}")
    return result


class _Silent(StreamEmitter):
    """It passes on only what the calls write themselves."""

    def flush(self, starts: Any) -> None:
        pass

    def settled(self, attempt: Attempt) -> None:
        pass

    def _finished(self, task: TaskState) -> None:
        pass
