"""Writes that queue up during a commit share the next one.

The callers of a commit are woken one by another. Hundreds at once would spend most of their time
asking for the GIL.
"""

import os
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar
from weakref import WeakSet

from towpath.core.errors import JournalError

T = TypeVar("T")


class _Turn(Generic[T]):
    is_taken = False
    is_done = False
    has_left = False
    error: JournalError | None = None

    def __init__(self, writes: list[T]) -> None:
        self.writes = writes
        self.bell = threading.Lock()  # It is held until it is rung.
        self.bell.acquire()

    def ring(self) -> None:
        if self.bell.locked():
            self.bell.release()


class CommitQueue(Generic[T]):
    """It has no thread: a caller that finds a writer free commits for all who wait."""

    def __init__(self, commit: Callable[[list[T]], object], writers: int) -> None:
        self._commit = commit
        self._writers = writers
        self._reset()
        _queues.add(self)

    def _reset(self) -> None:
        self._free_writers = self._writers
        self._waiting: list[_Turn[T]] = []
        self._asleep: deque[_Turn[T]] = deque()  # Their commits are done.
        self._lock = threading.Lock()

    def commit(self, writes: list[T]) -> None:
        mine = _Turn(writes)
        batch: list[_Turn[T]] = []
        try:
            with self._lock:
                self._waiting.append(mine)
                self._take(mine, batch)
            while not batch and mine.bell.acquire() and not mine.is_done:
                with self._lock:
                    self._take(mine, batch)
            if batch:
                self._commit([write for turn in batch for write in turn.writes])
        except BaseException as error:
            cause = str(error) if isinstance(error, JournalError) else "A commit was interrupted."
            for turn in batch:
                turn.error = JournalError(cause)
            raise
        finally:
            self._leave(mine, batch)
        if mine.error is not None:
            raise mine.error

    def _take(self, mine: _Turn[T], batch: list[_Turn[T]]) -> None:
        """Fill the batch with all that wait, if it falls to this caller to commit them."""
        if self._free_writers and not mine.is_taken:
            batch += self._waiting
            self._waiting = []
            self._free_writers -= 1
            for turn in batch:
                turn.is_taken = True

    def _leave(self, mine: _Turn[T], batch: list[_Turn[T]]) -> None:
        with self._lock:
            mine.has_left = True
            self._free_writers += bool(batch)
            for turn in batch:
                turn.is_done = True
            self._asleep += batch
            if not mine.is_taken:  # Its caller was interrupted while it queued.
                self._waiting = [turn for turn in self._waiting if turn is not mine]
            if self._free_writers and self._waiting:
                self._waiting[0].ring()
            while self._asleep:
                if not (turn := self._asleep.popleft()).has_left:
                    turn.ring()
                    break


_queues = WeakSet[CommitQueue[Any]]()


def _after_fork() -> None:
    """The child has none of the threads that were committing or waiting."""
    for queue in _queues:
        queue._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
