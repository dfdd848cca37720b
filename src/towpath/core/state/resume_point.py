"""Where a stored flow stands: what has been read of it from the journal, as plain data.

A flow that records checkpoints stands at its last one, and only the events since then matter. Any
other flow stands wherever all its events have brought it.
"""

from dataclasses import dataclass
from typing import NamedTuple

from towpath.core.events import (
    RunMigrated,
    RunStarted,
    StepAmended,
    StoredCheckpoint,
    StoredEvent,
    StoredSend,
)
from towpath.core.migrations import after_migration, as_migrated, former_names, in_present_terms
from towpath.core.state.tasks import TaskTable


@dataclass(slots=True)
class CheckpointRecord:
    """A stored checkpoint, with all that was recorded between it and the next one."""

    seq: int
    at: float
    checkpoint: StoredCheckpoint
    events: list[StoredEvent]  # These lie between this checkpoint and the next.
    amendments: list[StepAmended]

    @classmethod
    def of(
        cls, seq: int, at: float, checkpoint: StoredCheckpoint, events: list[StoredEvent]
    ) -> "CheckpointRecord":
        """Make a record in which tasks have the names that any later migration gave them."""
        if RunMigrated in map(type, events):
            renamed, *events = in_present_terms([checkpoint, *events])
            assert isinstance(renamed, StoredCheckpoint)
            checkpoint = renamed
        return cls(seq, at, checkpoint, events, [it for it in events if type(it) is StepAmended])

    @property
    def first_names(self) -> dict[str, str]:
        """The original names of the tasks that migrations have renamed, which their ids keep."""
        return former_names(self.events, self.checkpoint.first_names)

    @property
    def next(self) -> list[str]:
        """The nodes that edges have led to, and then those that a `Command` has added since."""
        return [*self.checkpoint.next, *(name for it in self.amendments for name in it.next)]

    @property
    def sends(self) -> list[StoredSend]:
        """The step's Sends. The position of each is the `item` of its task."""
        return [*self.checkpoint.sends, *(send for it in self.amendments for send in it.sends)]

    def events_of_last_run(self) -> list[StoredEvent]:
        """Return the last run's events. A `Command` can start a new run at an old checkpoint."""
        starts = [at for at, event in enumerate(self.events, 1) if type(event) is RunStarted]
        return self.events[starts[-1] if starts else 0 :]


class ResumePoint(NamedTuple):
    """All that has to be known of one flow of a run, in order to carry it on or to migrate it."""

    scope: str
    started: RunStarted
    seq: int  # This is the number of its last checkpoint, or else of its start.
    events: list[StoredEvent]  # These have followed that event, and have the tasks' present names.
    checkpoint: CheckpointRecord | None

    @property
    def first_names(self) -> dict[str, str]:
        """The original names of the tasks that migrations have renamed, which their ids keep."""
        return former_names(self.events) if self.checkpoint is None else self.checkpoint.first_names

    def tasks(self) -> TaskTable:
        """Return what has become of the tasks that the events are about."""
        return TaskTable(self.events)

    def after(self, migration: RunMigrated) -> "ResumePoint":
        """Return the point as it would be read once this migration had been recorded."""
        started = as_migrated(self.started, migration)
        if (old := self.checkpoint) is None:
            return self._replace(started=started, events=after_migration(self.events, migration))
        checkpoint, *events = after_migration([old.checkpoint, *old.events], migration)
        assert isinstance(checkpoint, StoredCheckpoint)
        amendments = [it for it in events if type(it) is StepAmended]
        new = CheckpointRecord(old.seq, old.at, checkpoint, events, amendments)
        return self._replace(started=started, events=new.events_of_last_run(), checkpoint=new)
