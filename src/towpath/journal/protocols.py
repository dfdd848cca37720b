"""What a store must do to be a journal. All policy is above this interface."""

import time
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from threading import Event
from typing import NamedTuple, TypedDict, Unpack

from towpath.core.errors import JournalError, LeaseLostError, RunConflictError, TowpathError
from towpath.core.status import AT_REST, RunStatus
from towpath.system.clock import SYSTEM_CLOCK

ROOT = ""
"""The scope of a run's own flow. Each nested flow has a scope of its own."""

ASIDE = "!:"
"""Begins the scopes that are no flow's: a run's book, and the list of a flow's migrations."""

END_OF_THREAD = 2**62


class Entry(NamedTuple):
    """The events that one flow recorded at one moment. `entries.py` packs and checks it."""

    seq: int  # Of its first event. A thread's events are numbered from 1.
    size: int  # How many events.
    scope: str
    at: float
    link: bytes  # The checksum of the entry before it.
    checksum: bytes
    events: bytes
    payload: bytes | None  # The values in them. A store may leave a large one out of a page.


class RunRow(NamedTuple):
    """The index of runs. It holds nothing that the events do not."""

    id: str
    thread: str
    flow: str
    status: RunStatus
    created_at: float
    updated_at: float
    first_seq: int
    last_seq: int  # As of the last change to this row.
    version: str | None = None  # "" if its flow has none, and None if it is of format 1.
    wake_at: float | None = None  # While it waits.
    line: str | None = None  # A worker takes it once the earlier runs of this line have ended.
    may_ask: bool = False  # It has asked a person, or stood at a breakpoint, and may still.

    @property
    def due_at(self) -> float:
        """The time at which its timer runs out or, for a queued run, at which it was queued."""
        return self.updated_at if self.wake_at is None else self.wake_at

    def is_due(self, now: float) -> bool:
        return self.status not in AT_REST or (self.wake_at is not None and self.wake_at <= now)


class RunQuery(TypedDict, total=False):
    """What runs are looked up by. None counts as left out."""

    id: str | None
    thread: str | None
    flow: str | None
    status: RunStatus | None
    search: str | None  # Part of the id or of the thread's, in any letter case.
    since: float | None  # These two are about when it was created.
    until: float | None
    older_than: str | None  # A run's id.
    may_ask: bool
    by_wake_time: bool  # Only those that have one, and the soonest first.


class Headcount(NamedTuple):
    """Of the runs that have one flow and one status."""

    flow: str
    status: RunStatus
    runs: int
    earliest: float  # When the first of them came to that status.
    latest: float


class Remark(NamedTuple):
    """A log line, a chunk of a stream or a span's id. Nothing that a run does depends on it."""

    number: int  # Among its run's remarks of that kind, from 1.
    seq: int  # The event that it came after.
    at: float
    task: str
    attempt: int
    body: bytes


class Remarks(NamedTuple):
    """New ones, in order. Of the run's remarks of this kind, only the last `keep` stay."""

    run: str
    kind: str
    new: Sequence[Remark]
    keep: int


FlowId = tuple[str, str]
"""A name, and a version or ""."""


class KeyRow(NamedTuple):
    """The index of business keys. A row has all that another run needs, and outlives its own."""

    key: str
    effect: str
    status: str
    generation: int
    arguments: bytes
    result: bytes | None
    run: str  # The one that last acted on it.
    users: Sequence[str]  # The runs that rely on it, of which the last to fail undoes it.
    version: int  # Each write raises it by one.


class KeyWrite(NamedTuple):
    """A claim replaces the row of that version, or makes one if that is 0, or else is refused.

    Any other write sets the status and the result, and is passed over unless `run` is the same.
    """

    row: KeyRow
    is_claim: bool = False


class KeyTakenError(TowpathError):
    """Another run has written a row that a claim rests on, since that was read."""


class JournalGoneError(JournalError):
    """The journal's file has been deleted or replaced, so waiting for it is of no use."""


class Lease(NamedTuple):
    thread: str
    key: int
    token: int
    seconds: float  # The length that it was claimed for.


class Holder(NamedTuple):
    owner: str
    seconds_left: float
    token: int


class Append(NamedTuple):
    lease: Lease
    entries: Sequence[Entry] = ()
    runs: Sequence[RunRow] = ()
    keys: Sequence[KeyWrite] = ()
    remarks: Sequence[Remarks] = ()
    unchanged: RunRow | None = None  # Its claims are also refused if this row has changed.


class Journal(ABC):
    """Every method may be called from any thread, and raises `JournalError` if the store fails.

    Reading a damaged row raises `DamagedJournalError`. But `due`, `at_work` and `mail` log it and
    leave it out, so that a worker goes on with its other work.
    """

    name: str
    is_durable: bool
    """It outlives the process, and so it also blocks on I/O."""
    clock = SYSTEM_CLOCK

    @property
    def identity(self) -> object:
        """Equal for two handles on one store."""
        return self

    @abstractmethod
    def holder(self, thread: str) -> Holder | None:
        """Who has claimed the thread and not released it."""

    @abstractmethod
    def claim(self, thread: str, owner: str, seconds: float, oust: str | None) -> Lease | None:
        """Take the thread, under a new token, if it is free, expired, or held by `oust`."""

    @abstractmethod
    def renew(self, leases: Sequence[Lease], seconds: float) -> None:
        """Extend those of the leases that have not been taken over."""

    @abstractmethod
    def release(self, lease: Lease) -> None:
        """Free the thread, unless it has been taken over."""

    @abstractmethod
    def append(self, append: Append) -> None:
        """Store all of this durably, or none of it. Refused unless the token is the latest."""

    def append_all(self, appends: Sequence[Append]) -> list[BaseException | None]:
        """As `append` for each, in one commit if the journal can. Gives what each would raise."""
        errors: list[BaseException | None] = []
        for append in appends:
            try:
                self.append(append)
                errors.append(None)
            except BaseException as error:
                errors.append(error)
        return errors

    @abstractmethod
    def entries(
        self, thread: str, scope: str | None, first: int, last: int, backwards: bool, limit: int
    ) -> list[Entry]:
        """A page of the entries with `first <= seq <= last`, of one nested scope or of all."""

    @abstractmethod
    def scopes(self, thread: str) -> list[str]:
        """Those of the thread's nested flows."""

    @abstractmethod
    def payload(self, thread: str, seq: int) -> bytes:
        """The payload that `entries` left out."""

    @abstractmethod
    def runs(self, *, limit: int | None = None, **query: Unpack[RunQuery]) -> list[RunRow]:
        """The runs that match, newest first."""

    @abstractmethod
    def census(self, status: RunStatus | None = None) -> list[Headcount]:
        """By flow and status."""

    @abstractmethod
    def remarks(self, run: str, kind: str, after: int = 0) -> list[Remark]:
        """Those with a higher number than `after`, in order."""

    @abstractmethod
    def last_remark(self, run: str, kind: str) -> int:
        """Its number, or 0."""

    def due(self, flows: Collection[FlowId], now: float, limit: int) -> list[RunRow]:
        """Return the runs of these flows that are due, in the order in which they became so.

        Timers and queued runs share that one order, so neither kind can starve the other.
        """
        runs = [*self._timers(flows, now, limit), *self._queued(flows, limit)]
        return sorted(runs, key=lambda run: run.due_at)[:limit]

    @abstractmethod
    def _timers(self, flows: Collection[FlowId], now: float, limit: int) -> list[RunRow]:
        """Return the runs whose timers have run out, the earliest first."""

    @abstractmethod
    def _queued(self, flows: Collection[FlowId], limit: int) -> list[RunRow]:
        """Return the queued runs that are first in their lines, the longest queued first."""

    @abstractmethod
    def at_work(self) -> list[tuple[RunRow, Holder | None]]:
        """The runs that are running or compensating."""

    @abstractmethod
    def next_timer(self, after: float) -> float | None:
        """Of any run or note."""

    @abstractmethod
    def watch(self, ring: Callable[[], object], stop: Event) -> None:
        """Until `stop` is set, call `ring` soon after each write that may have made work due."""

    @abstractmethod
    def notes(
        self,
        kind: str,
        name: str | None = None,
        due: float | None = None,
        skip_damaged: bool = False,
    ) -> dict[str, bytes]:
        """What is kept beside the runs: schedules, releases, and which workers there are."""

    @abstractmethod
    def put_note(
        self,
        kind: str,
        name: str,
        note: bytes | None,
        due_at: float | None = None,
        lease: Lease | None = None,
    ) -> None:
        """None removes it. With a lease, it is refused unless the token is the latest."""

    @abstractmethod
    def key(self, key: str) -> KeyRow | None:
        """What is known of a business key."""

    @abstractmethod
    def forget_key(self, row: KeyRow) -> None:
        """Remove it, unless it has been written since it was read."""

    @abstractmethod
    def post(self, thread: str, id: str, message: bytes) -> None:
        """Leave a message for the thread's owner, who alone may record what it asks for."""

    @abstractmethod
    def mail(self, thread: str) -> dict[str, bytes]:
        """The messages that have been left, by their ids, oldest first."""

    @abstractmethod
    def addressees(self) -> set[str]:
        """The threads that have messages."""

    @abstractmethod
    def discard(self, id: str) -> None:
        """Remove a message."""

    @abstractmethod
    def erase(self, lease: Lease) -> None:
        """Remove the thread with its entries, runs, remarks and messages. Business keys stay."""

    @abstractmethod
    def excise(self, lease: Lease, gaps: Sequence[Entry], run_ids: Collection[str]) -> None:
        """Put each gap in the place of the entries that it spans, and remove these runs."""

    def threads(self) -> Iterable[str]:
        """Return the threads that have events, or a run whose row is intact."""
        return dict.fromkeys(run.thread for run in reversed(self.runs()))

    def damage(self) -> Iterable[str]:
        """Describe all damage to the store, except that which its threads' events show."""
        return ()

    def give_up_after(self, seconds: float) -> None:  # noqa: B027
        """From that long after now, do not wait for a server that is away."""

    @abstractmethod
    def close(self) -> None:
        """Let go of connections. They are opened again if the journal is used again."""


def first_token() -> int:
    """Not 1, which the owner of an erased thread of that name or key may still be holding."""
    return time.time_ns() // 1000


def is_of(run: RunRow, flows: Collection[FlowId]) -> bool:
    if run.version is None:
        return any(name == run.flow for name, _ in flows)
    return (run.flow, run.version) in flows


def folded(*names: str) -> str:
    """Return the text that a search compares. Databases themselves fold only some letters' case.

    A capital letter stands between the names, because no folded text can match across it.
    """
    return "A".join([unicodedata.normalize("NFC", name.casefold()) for name in names])


def effect_log_scope(run_id: str) -> str:
    return f"{ASIDE}book:{run_id}"


def migrations_scope(run_id: str, scope: str) -> str:
    return f"{ASIDE}migrations:{run_id}:{scope}"


def is_aside(scope: str) -> bool:
    return scope.startswith(ASIDE)


def is_memory(scope: str) -> bool:
    """That of a subgraph which keeps its state over calls. Any other has a task's id in it."""
    return scope != ROOT and ":" not in scope


def lease_lost(lease: Lease) -> LeaseLostError:
    return LeaseLostError(
        f"Another process has taken over thread {lease.thread!r}, because this one did not renew "
        "its lease in time. This one has stopped, and its last result was not recorded."
    )


def id_taken(run: RunRow) -> RunConflictError:
    return RunConflictError(f"The id {run.id!r} belongs to a run on another thread. Use a new id.")
