"""A run's questions and its book, kept up to date by reading only the events that are new.

A person may answer or resolve thousands of times in one run, and must not pay for the whole run
each time. An engine keeps the views of the last few runs that it was asked about, since a server
makes a new `Run` for each request.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import cast

from towpath.core.events import Checkpoint, EffectLogEvent, HistoryPruned, RunMigrated
from towpath.core.state.effects import EffectState
from towpath.core.state.questions import Questions
from towpath.core.status import ENDED
from towpath.journal.log.effects import read_effect_state
from towpath.journal.log.reader import ThreadReader
from towpath.journal.protocols import ROOT, Entry, Journal, RunRow, effect_log_scope
from towpath.journal.state.history import present_events

_VIEWS_KEPT = 8
_NEW_BEGINNINGS = (Checkpoint, HistoryPruned, RunMigrated)


class RunView:
    """What it lends is shared with other threads, so keep none of it past the `with` block."""

    def __init__(self, reader: ThreadReader, run_id: str) -> None:
        self.reader = reader
        self._run_id = run_id
        self._lock = threading.RLock()
        self._head: Entry | None = None  # The last entry that has been taken in.
        self._questions: Questions | None = None
        self._effect_state: EffectState | None = None

    @contextmanager
    def questions(self, run: RunRow) -> Iterator[Questions]:
        with self._lock:
            if run.status in ENDED:
                self._questions = None
                yield Questions()
                return
            self._catch_up()
            if self._questions is None:
                events = present_events(self.reader, run.first_seq, self._last_seq)
                self._questions = Questions(events)
            yield self._questions

    @contextmanager
    def effect_state(self) -> Iterator[EffectState]:
        with self._lock:
            self._catch_up()
            if self._effect_state is None:
                self._effect_state = read_effect_state(self.reader, self._run_id, self._last_seq)
            yield self._effect_state

    @contextmanager
    def book_to_write(self) -> Iterator[EffectState]:
        """Lend the book to the holder of the run's lease, who commits all that it adds to it."""
        with self.effect_state() as effect_state:
            self._effect_state = None  # If the commit fails, the book is ahead of the journal.
            yield effect_state
            self._head, self._effect_state = self.reader.head(), effect_state

    @property
    def _last_seq(self) -> int:
        return 0 if self._head is None else self._head.seq + self._head.size - 1

    def _catch_up(self) -> None:
        head, questions, effect_state = self._head, self._questions, self._effect_state
        self._questions = self._effect_state = None  # In case reading fails half way.
        if (
            head is None
            or (questions is None and effect_state is None)
            or not self.reader.still_has(head)
        ):
            self._head = self.reader.head()
            return
        for _, entry, event in self.reader.forwards(None, self._last_seq + 1):
            self._head = entry
            if entry.scope == ROOT and isinstance(event, _NEW_BEGINNINGS):
                questions = None
            elif entry.scope == ROOT and questions is not None:
                questions.add(event)
            elif entry.scope == effect_log_scope(self._run_id) and effect_state is not None:
                effect_state.add(cast(EffectLogEvent, event))
        self._questions, self._effect_state = questions, effect_state


def recent_views(journal: Journal) -> Callable[[str, str], RunView]:
    """Return a function that gives the view for a thread and a run's id, and keeps the last few."""
    return lru_cache(_VIEWS_KEPT)(lambda thread, id: RunView(ThreadReader(journal, thread), id))
