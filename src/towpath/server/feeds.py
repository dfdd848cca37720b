"""A run's events and chunks as server-sent events.

All streams of one run share one reader, and all readers take turns on one thread. So however many
streams are open, they keep neither the server's other requests nor a worker waiting.
"""

import asyncio
import math
from bisect import bisect_right
from collections.abc import AsyncIterator
from operator import itemgetter
from typing import Any

from anyio import CapacityLimiter, to_thread
from sse_starlette import ServerSentEvent

from towpath.core.errors import JournalError
from towpath.core.status import ENDED
from towpath.engine.read.output import Chunk, chunks_of
from towpath.engine.read.tail import Follower
from towpath.engine.records import Event
from towpath.journal.protocols import Journal, RunRow
from towpath.reports.values import excerpt, public_fields, to_json
from towpath.runtime.streaming.persist import MOST_CHUNKS

Position = tuple[int, int]
"""An event's number and 0, or for a chunk the number of the event before it and its own."""

_ROOM_FOR_CHANGES = 65_536
_SOONEST_SECONDS, _IDLE_SECONDS, _IDLE_SECONDS_A_FEED = 0.03, 0.25, 0.005
_BATCH = 200


class _Reader:
    def __init__(self, journal: Journal, run: RunRow) -> None:
        self._journal = journal
        self._run = run
        self._follower = Follower(journal, run)
        self._last_chunk = 0

    def read_on(self) -> tuple[list[tuple[Position, bytes]], bool]:
        """What is new, in order, and whether nothing more will come."""
        rows = self._journal.runs.find(id=self._run.id)
        news = [_of_event(event) for event in self._follower.catch_up()] if rows else []
        for chunk in chunks_of(self._journal, self._run.id, self._last_chunk):
            if chunk.seq <= self._follower.last_seq:  # Else its event is yet to be read.
                news.append(_of_chunk(self._run.id, chunk))
                self._last_chunk = chunk.number
        return sorted(news), not rows or rows[0].status in ENDED


class _Feed:
    def __init__(self) -> None:
        self.messages: list[tuple[Position, bytes]] = []
        self.readers = 0
        self.rounds = 0
        self._dropped = 0
        self.is_over = False
        self.changed = asyncio.Event()
        self.task: asyncio.Task[None] | None = None

    def add(self, news: list[tuple[Position, bytes]]) -> None:
        """Like the journal, it keeps only the newest chunks."""
        self.messages += news
        self.rounds += 1
        newest = max((number for (_, number), _ in news), default=0)
        if newest > self._dropped + 2 * MOST_CHUNKS:
            self._dropped = newest - MOST_CHUNKS
            self.messages = [it for it in self.messages if not 0 < it[0][1] <= self._dropped]

    def ring(self) -> None:
        changed, self.changed = self.changed, asyncio.Event()
        changed.set()


class Feeds:
    is_closed = False

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._feeds: dict[tuple[object, str], _Feed] = {}
        self._turns = CapacityLimiter(1)

    async def stream(self, run: RunRow, after: Position, follow: bool) -> AsyncIterator[bytes]:
        key = asyncio.get_running_loop(), run.id
        if (feed := self._feeds.get(key)) is None:
            feed = self._feeds[key] = _Feed()
            feed.task = asyncio.create_task(self._fill(feed, key, run))
        feed.readers += 1
        last_round = math.inf if follow else feed.rounds + 2  # One may have begun already.
        try:
            while True:
                start = bisect_right(feed.messages, after, key=itemgetter(0))
                if batch := feed.messages[start : start + _BATCH]:
                    after = batch[-1][0]
                    yield b"".join(message for _, message in batch)
                elif feed.is_over or feed.rounds >= last_round:
                    return
                else:
                    await feed.changed.wait()
        finally:
            feed.readers -= 1

    async def _fill(self, feed: _Feed, key: tuple[object, str], run: RunRow) -> None:
        wait = _SOONEST_SECONDS
        try:
            reader = await to_thread.run_sync(_Reader, self._journal, run, limiter=self._turns)
            while feed.readers and not (feed.is_over or self.is_closed):
                news, feed.is_over = await to_thread.run_sync(reader.read_on, limiter=self._turns)
                feed.add(news)
                feed.ring()
                idle = max(_IDLE_SECONDS, _IDLE_SECONDS_A_FEED * len(self._feeds))
                wait = _SOONEST_SECONDS if news else min(wait * 1.5, idle)
                if not feed.is_over:
                    await asyncio.sleep(wait)
        except JournalError as error:  # With no id, so that a client comes back to the same place.
            facts = {"kind": "journal_error", "detail": str(error)}
            trouble = ServerSentEvent(to_json(facts), event=facts["kind"], sep="\n")
            feed.messages.append(((2**62, 0), trouble.encode()))
        finally:
            del self._feeds[key]
            feed.is_over = True
            feed.ring()


def _of_event(event: Event) -> tuple[Position, bytes]:
    changes, is_cut = excerpt(event.changes, _ROOM_FOR_CHANGES)
    data = public_fields(event) | {"changes": changes, "changes_cut": is_cut}
    return (event.seq, 0), _message(str(event.seq), data)


def _of_chunk(run_id: str, chunk: Chunk) -> tuple[Position, bytes]:
    data = {"run": run_id} | {
        it: getattr(chunk, it) for it in ("kind", "number", "at", "task", "attempt", "data")
    }
    return (chunk.seq, chunk.number), _message(f"{chunk.seq}.{chunk.number}", data)


def _message(id: str, data: dict[str, Any]) -> bytes:
    return ServerSentEvent(to_json(data), event=data["kind"], id=id, sep="\n").encode()
