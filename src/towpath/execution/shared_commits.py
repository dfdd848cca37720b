"""The runs of one event loop share a trip to a thread, and one commit, for their steps."""

import asyncio
from contextlib import suppress
from functools import partial

from towpath.execution import threads
from towpath.execution.execution import Execution
from towpath.execution.loops import call_on
from towpath.journal.base import Journal
from towpath.journal.writer import ThreadWriter

_Line = tuple[asyncio.AbstractEventLoop, Journal]


class _Step:
    __slots__ = ("error", "execution", "is_done", "waiter")

    def __init__(self, execution: Execution, waiter: asyncio.Future[None]) -> None:
        self.execution = execution
        self.waiter = waiter
        self.is_done = False
        self.error: BaseException | None = None


_waiting: dict[_Line, list[_Step]] = {}  # A line is here while it has a commit under way.


async def commit(execution: Execution) -> None:
    """A cancel waits for it, so that a commit is never left open."""
    assert execution.recorder is not None
    loop = asyncio.get_running_loop()
    line, step = (loop, execution.recorder.writer.journal), _Step(execution, loop.create_future())
    if line not in _waiting:
        for left in [it for it in _waiting.copy() if it[0].is_closed()]:
            _waiting.pop(left, None)
        _waiting[line] = []
        loop.call_soon(_send, line)  # After the runs that are ready now have joined.
    _waiting[line].append(step)
    try:
        await step.waiter
    except asyncio.CancelledError:
        while not step.is_done:
            step.waiter = loop.create_future()
            with suppress(asyncio.CancelledError):
                await step.waiter
        raise
    if step.error is not None:
        raise step.error


def _send(line: _Line) -> None:
    steps, _waiting[line] = _waiting[line], []
    try:
        threads.submit(partial(_write, line, steps))
    except RuntimeError as error:  # No thread can be started.
        for step in steps:
            step.error = error
        _land(line, steps)


def _write(line: _Line, steps: list[_Step]) -> None:
    due: list[ThreadWriter] = []
    for step in steps:
        try:
            step.execution.commit(due)
        except BaseException as error:
            step.error = error
    if failed := ThreadWriter.commit_all(due):
        for step in steps:
            assert step.execution.recorder is not None
            step.error = step.error or failed.get(step.execution.recorder.writer)
    call_on(line[0], _land, line, steps)


def _land(line: _Line, steps: list[_Step]) -> None:
    for step in steps:
        step.is_done = True
        if not step.waiter.done():
            step.waiter.set_result(None)
    if _waiting[line]:
        line[0].call_soon(_send, line)
    else:
        del _waiting[line]
