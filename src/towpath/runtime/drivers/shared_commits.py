"""Committing a flow's events from an event loop, which must not block on the journal."""

import asyncio
from contextlib import suppress
from functools import partial

from towpath.journal.log.writer import ThreadWriter
from towpath.journal.protocols import CommitWaiter
from towpath.runtime.context import FlowContext
from towpath.runtime.drivers.bridge import in_thread


async def commit(flow: FlowContext) -> None:
    """Stage the flow's events, and wait until the journal's committer has stored them.

    A cancel of the calling task waits too, so that a commit is never left open.
    """
    assert flow.recorder is not None
    writer = flow.recorder.writer
    # The loop must not wait for a lock that an effect, or a budget's effect log, holds during I/O.
    is_quick = flow.machine.meter is None and not flow.recorder.codec.has_seen_bulk
    if is_quick and writer.staging.acquire(blocking=False):
        try:
            flow.commit(only_stage=True)
        finally:
            writer.staging.release()
    else:
        await in_thread(partial(flow.commit, only_stage=True))
    try:
        error = await (waiter := _submit(writer))
    except asyncio.CancelledError:
        while waiter.cancelled():
            with suppress(asyncio.CancelledError):
                await (waiter := _submit(writer))
        raise
    if error is not None:
        raise error


def _submit(writer: ThreadWriter) -> CommitWaiter:
    waiter: CommitWaiter = asyncio.get_running_loop().create_future()
    writer.submit(waiter)
    return waiter
