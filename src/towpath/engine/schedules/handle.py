"""The `ScheduleHandle` class."""

from __future__ import annotations

from contextlib import AbstractContextManager
from datetime import datetime, timedelta
from itertools import islice
from typing import TYPE_CHECKING, Self
from zoneinfo import ZoneInfo

from towpath.core.errors import InvalidInputError
from towpath.core.names import check_by
from towpath.core.policies.limits import check_count
from towpath.engine.schedules.firing import run_id_for
from towpath.engine.schedules.schedule import KIND, StoredSchedule, stored_schedule, thread_of
from towpath.journal.protocols import Lease
from towpath.runtime.context import new_run_id

if TYPE_CHECKING:
    from towpath.engine.engine import Engine


class ScheduleHandle:
    """A schedule in a journal. Like a `Run`, it reads the journal each time it is asked."""

    def __init__(self, engine: Engine, name: str) -> None:
        self.name = name
        self._engine = engine
        self._journal = engine._leases.journal

    @property
    def flow(self) -> str:
        return self._stored().flow

    @property
    def when(self) -> str | timedelta:
        when = self._stored().when
        return when if isinstance(when, str) else timedelta(seconds=when)

    @property
    def paused(self) -> bool:
        return self._stored().is_paused

    def next_times(self, count: int = 3) -> list[datetime]:
        """In its own time zone. Empty while it is paused."""
        check_count(count, "count", least=0, error=InvalidInputError)
        stored = self._stored()
        after = max(stored.cursor, self._journal.clock._timestamp())
        ticks = () if stored.is_paused else islice(stored.ticks(after), count)
        return [datetime.fromtimestamp(tick, ZoneInfo(stored.tz)) for tick in ticks]

    def pause(self, *, by: str | None = None) -> Self:
        """It makes no runs until it is resumed."""
        with self._holding() as lease:
            self._stored()._replace(is_paused=True, paused_by=check_by(by)).save(
                self._journal, lease
            )
        return self

    def resume(self, *, by: str | None = None) -> Self:
        """The ticks of the pause are not caught up on."""
        with self._holding() as lease:
            if (stored := self._stored()).is_paused:
                now = self._journal.clock._timestamp()
                stored = stored._replace(is_paused=False, cursor=now, paused_by=check_by(by))
                stored.save(self._journal, lease)
        return self

    def trigger(self, *, by: str | None = None) -> str:
        """Have a worker make one run for the present moment, even if it is paused.

        It gives the id that the run will have, once a worker has made it.
        """
        with self._holding() as lease:
            stored, now = self._stored(), self._journal.clock._timestamp()
            id = f"{run_id_for(stored, int(now))}-{new_run_id()[:6]}"
            triggered = [*stored.triggered, (now, id, check_by(by))]
            stored._replace(triggered=triggered).save(self._journal, lease)
        return id

    def remove(self) -> None:
        """The runs that it has made stay."""
        with self._holding() as lease:
            self._journal.metadata.put(KIND, self._stored().name, None, None, lease)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ScheduleHandle):
            return NotImplemented
        return other.name == self.name and other._journal.identity == self._journal.identity

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"<ScheduleHandle {self.name!r}>"

    def _stored(self) -> StoredSchedule:
        return stored_schedule(self._journal, self.name)

    def _holding(self) -> AbstractContextManager[Lease]:
        return self._engine._leases.holding(thread_of(self.name))
