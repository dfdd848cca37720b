"""`ScheduleHandle`, the public handle on one schedule. It is a facade on the internal `Client`."""

from datetime import datetime, timedelta
from typing import Self

from towpath.engine.client import Client


class ScheduleHandle:
    """A schedule in a journal. Like a `Run`, it reads the journal each time it is asked."""

    def __init__(self, client: Client, name: str) -> None:
        self.name = name
        self._client = client

    @property
    def flow(self) -> str:
        """The name of the flow that it runs."""
        return self._client.schedules.get(self.name).flow

    @property
    def when(self) -> str | timedelta:
        """Its cron line, or its interval."""
        when = self._client.schedules.get(self.name).when
        return when if isinstance(when, str) else timedelta(seconds=when)

    @property
    def paused(self) -> bool:
        return self._client.schedules.get(self.name).is_paused

    def next_times(self, count: int = 3) -> list[datetime]:
        """Return its next times, in its own time zone. A paused schedule has none."""
        return self._client.schedules.next_times(self.name, count)

    def pause(self, *, by: str | None = None) -> Self:
        """Have it make no runs until it is resumed."""
        self._client.schedules.pause(self.name, by)
        return self

    def resume(self, *, by: str | None = None) -> Self:
        """Have it go on from now. The times that fell within the pause get no runs."""
        self._client.schedules.resume(self.name, by)
        return self

    def trigger(self, *, by: str | None = None) -> str:
        """Have a worker make one run for the present moment, even if the schedule is paused.

        It returns the id that the run will have, once a worker has made it.
        """
        return self._client.schedules.trigger(self.name, by)

    def remove(self) -> None:
        """Remove the schedule. The runs that it has made stay."""
        self._client.schedules.remove(self.name)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ScheduleHandle):
            return NotImplemented
        is_same_journal = other._client.journal.identity == self._client.journal.identity
        return other.name == self.name and is_same_journal

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"<ScheduleHandle {self.name!r}>"
