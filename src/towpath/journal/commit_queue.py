"""Writes that queue up during a commit share the next one."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from towpath.core.errors import JournalError

T = TypeVar("T")


@dataclass(slots=True, eq=False)
class _Turn(Generic[T]):
    writes: list[T]
    wake: threading.Condition | None = None  # Its own, so that a commit wakes nobody in vain.
    is_taken: bool = False
    is_done: bool = False
    error: JournalError | None = None


class CommitQueue(Generic[T]):
    """It has no thread: a caller that finds a writer free commits for all who wait."""

    def __init__(self, commit: Callable[[list[T]], object], writers: int) -> None:
        self._commit = commit
        self._free_writers = writers
        self._waiting: list[_Turn[T]] = []
        self._lock = threading.Lock()

    def commit(self, writes: list[T]) -> None:
        mine = _Turn(writes)
        batch: list[_Turn[T]] = []
        try:
            with self._lock:
                self._waiting.append(mine)
                while not mine.is_done and (mine.is_taken or not self._free_writers):
                    mine.wake = mine.wake or threading.Condition(self._lock)
                    mine.wake.wait()
                if not mine.is_done:
                    batch, self._waiting = self._waiting, []
                    self._free_writers -= 1
                    for turn in batch:
                        turn.is_taken = True
            if batch:
                self._commit([write for turn in batch for write in turn.writes])
        except BaseException as error:
            cause = str(error) if isinstance(error, JournalError) else "A commit was interrupted."
            for turn in batch:
                turn.error = JournalError(cause)
            raise
        finally:
            if not mine.is_done:
                self._hand_on(mine, batch)
        if mine.error is not None:
            raise mine.error

    def _hand_on(self, mine: _Turn[T], batch: list[_Turn[T]]) -> None:
        with self._lock:
            self._free_writers += bool(batch)
            for turn in batch:
                turn.is_done = True
            if not mine.is_taken:  # Its caller was interrupted while it queued.
                self._waiting = [turn for turn in self._waiting if turn is not mine]
            for turn in (*batch, *self._waiting[:1]):
                if turn.wake is not None:
                    turn.wake.notify()
