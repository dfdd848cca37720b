"""Following a run as it goes, in this process or in another."""

from collections.abc import Iterator

from towpath.core.events import RunStarted
from towpath.engine.read.timeline import Timeline
from towpath.engine.records import Event
from towpath.journal.log.reader import ThreadReader
from towpath.journal.protocols import ROOT, Journal, RunRow


class Follower:
    """Each `catch_up` reads on from where the last one stopped."""

    def __init__(self, journal: Journal, run: RunRow) -> None:
        self.flow = run.flow
        self.timeline = Timeline(run.id, run.thread)
        self._reader = ThreadReader(journal, run.thread)
        self._first = self._next = self._reader.span_of(run)[0]

    @property
    def last_seq(self) -> int:
        """Of the events that it has read."""
        return self._next - 1

    def catch_up(self) -> Iterator[Event]:
        for recorded in self._reader.forwards(None, self._next):
            seq, entry, stored = recorded
            if entry.scope == ROOT and isinstance(stored, RunStarted) and seq != self._first:
                return  # The thread's next run.
            self._next = seq + 1
            if (event := self.timeline.add(recorded)) is not None:
                yield event

    def skip_ahead(self) -> None:
        """Catch up for the sake of the timeline alone."""
        for _ in self.catch_up():
            pass
