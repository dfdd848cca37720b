"""Long conversations are kept between runs, so that a turn need not read all those before it."""

import threading
from collections.abc import Iterable
from typing import NamedTuple

from towpath.journal.state.deltas import DeltaEncoder

FEWEST_MESSAGES = 50
_MOST_THREADS, _MOST_BYTES = 256, 16 * 2**20


class _Kept(NamedTuple):
    head: bytes  # The checksum that stands for all that the thread held.
    ledger: DeltaEncoder
    size: int


class StateCache:
    def __init__(self) -> None:
        self._kept: dict[str, _Kept] = {}  # The longest unused comes first.
        self._size = 0
        self._lock = threading.Lock()

    def keep(self, thread: str, head: bytes, ledger: DeltaEncoder, keys: Iterable[str]) -> None:
        if all(ledger.length_of(key) < FEWEST_MESSAGES for key in keys):
            return
        with self._lock:
            self._pop(thread)
            kept = self._kept[thread] = _Kept(head, ledger, ledger.size)
            self._size += kept.size
            while len(self._kept) > _MOST_THREADS or self._size > _MOST_BYTES:
                self._pop(next(iter(self._kept)))

    def take(self, thread: str, head: bytes) -> DeltaEncoder | None:
        """None if anybody has written to the thread since."""
        if thread not in self._kept:
            return None
        with self._lock:
            kept = self._pop(thread)
        return kept.ledger if kept is not None and kept.head == head else None

    def _pop(self, thread: str) -> _Kept | None:
        if (kept := self._kept.pop(thread, None)) is not None:
            self._size -= kept.size
        return kept
