"""The runs of one event loop share a trip to a thread, and one commit, for their steps."""

import asyncio
from contextlib import suppress
from functools import partial

from towpath.journal.log.writer import ThreadWriter
from towpath.journal.protocols import Journal
from towpath.runtime.context import FlowContext
from towpath.runtime.drivers.bridge import call_on, in_thread
from towpath.system.scheduler import scheduler

_Line = tuple[asyncio.AbstractEventLoop, Journal]


class _Batch:
    def __init__(self) -> None:
        self.writers: list[ThreadWriter] = []
        self.waiters: list[asyncio.Future[None]] = []
        self.errors: dict[ThreadWriter, BaseException] | None = None  # Until it is done.


_filling: dict[_Line, _Batch] = {}  # A line is here while it has a commit under way.


async def commit(flow: FlowContext) -> None:
    """A cancel waits for it, so that a commit is never left open."""
    assert flow.recorder is not None
    writer, loop = flow.recorder.writer, asyncio.get_running_loop()
    # The loop must not wait for a lock that an effect, or a budget's clerk, holds during I/O.
    is_quick = flow.machine.meter is None and not flow.recorder.codec.has_seen_bulk
    if is_quick and writer.staging.acquire(blocking=False):
        try:
            flow.commit(only_stage=True)
        finally:
            writer.staging.release()
    else:
        await in_thread(partial(flow.commit, only_stage=True))
    batch = _filling.get(line := (loop, writer.journal)) or _open(line)
    batch.writers.append(writer)
    batch.waiters.append(waiter := loop.create_future())
    try:
        await waiter
    except asyncio.CancelledError:
        while batch.errors is None:
            batch.waiters.append(waiter := loop.create_future())
            with suppress(asyncio.CancelledError):
                await waiter
        raise
    if batch.errors and writer in batch.errors:
        raise batch.errors[writer]


def _open(line: _Line) -> _Batch:
    for left in [it for it in _filling.copy() if it[0].is_closed()]:
        _filling.pop(left, None)
    line[0].call_soon(_send, line)  # After the runs that are ready now have joined.
    return _filling.setdefault(line, _Batch())


def _send(line: _Line) -> None:
    batch, _filling[line] = _filling[line], _Batch()
    try:
        scheduler().submit(
            lambda: call_on(line[0], _land, line, batch, ThreadWriter.commit_all(batch.writers))
        )
    except RuntimeError as error:  # No thread can be started.
        _land(line, batch, dict.fromkeys(batch.writers, error))


def _land(line: _Line, batch: _Batch, errors: dict[ThreadWriter, BaseException]) -> None:
    batch.errors = errors
    for waiter in batch.waiters:
        if not waiter.done():
            waiter.set_result(None)
    if _filling[line].writers:
        line[0].call_soon(_send, line)
    else:
        del _filling[line]
