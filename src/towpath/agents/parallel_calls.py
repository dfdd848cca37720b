"""Several calls within one task at once, each of which is recorded and may ask questions."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from towpath.common.hashing import digest
from towpath.compat.config import options_for
from towpath.compat.direct_writes import adopt_writes, with_writes
from towpath.compat.emitter import StreamEmitter, subscriptions_of
from towpath.compat.metadata import task_metadata
from towpath.core.dag.plan import DagNode, DagPlan
from towpath.core.policies.limits import DEFAULT_LIMITS
from towpath.flow import arun, calling_attempt, capture_logs, watch_run
from towpath.runtime.context import CALL_MARK
from towpath.runtime.drivers import sync_driver
from towpath.runtime.drivers.maybe_async import MaybeAsync, aresolve, resolve
from towpath.runtime.opening.nested import session_inside
from towpath.runtime.result import output_of
from towpath.runtime.tasks.attempt import Attempt

Job = Callable[[], MaybeAsync[Any]]


def call_in_parallel(
    jobs: Mapping[str, Job], identity: str, is_async: bool
) -> MaybeAsync[list[Any]]:
    """Run the jobs as a nested DAG, and return their results in order.

    Streams show only what the jobs write themselves. When the calling task runs again, finished
    jobs keep their results if `identity` is the same.
    """
    caller = calling_attempt()
    imported = None if caller is None else caller.flow.run.answers.questions.imported
    if caller is not None and imported is not None and caller.id in imported.begun:
        return (yield from _call_within_task(jobs, is_async))
    nodes = {
        name: DagNode(name=name, metadata={} if caller is None else task_metadata(caller))
        for name in jobs
    }
    for name, node in nodes.items():
        if is_async:
            node.arun = partial(_arun, jobs[name])
        else:
            node.run = partial(_run, jobs[name])
    limits = DEFAULT_LIMITS if caller is None else caller.flow.machine.plan.limits
    plan = DagPlan(
        name="calls", nodes=nodes, order=[*nodes], version=None, inputs={}, limits=limits
    )
    options = options_for(caller)
    if caller is None:
        watch_run(options)
        capture_logs(plan, is_recorded=False)
    elif subscriptions := subscriptions_of(caller.flow):
        options.instruments += (StreamEmitter(subscriptions),)
    kind = CALL_MARK + digest(identity.encode(errors="replace"), 8).hex()
    session = session_inside(plan, {}, options, caller, kind)
    results = (yield arun(session)) if is_async else output_of(sync_driver.run(session))
    return [adopt_writes(results[name], caller) for name in jobs]


def _call_within_task(jobs: Mapping[str, Job], is_async: bool) -> MaybeAsync[list[Any]]:
    """Run the jobs of a task that has paused under LangGraph, whose answers are the whole task's.

    LangGraph has shown the question of the first job in order or, under asyncio, of the first to
    ask. So that same job gets the answer here.
    """
    if is_async:
        gathered: list[Any] = yield _gather(jobs)
        return gathered
    results = []
    for job in jobs.values():
        results.append((yield from job()))
    return results


async def _gather(jobs: Mapping[str, Job]) -> list[Any]:
    import asyncio

    tasks = [asyncio.ensure_future(aresolve(job())) for job in jobs.values()]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await asyncio.gather(*tasks, return_exceptions=True)


def _run(job: Job, attempt: Attempt) -> Any:
    return _store(resolve(job(), attempt), attempt)


async def _arun(job: Job, attempt: Attempt) -> Any:
    return _store(await aresolve(job()), attempt)


def _store(result: Any, attempt: Attempt) -> Any:
    result = with_writes(result, attempt)
    if (codec := attempt.flow.codec) is not None:
        attempt.stored = codec.store(result, f"the result of {attempt.path!r}")
    return result
