"""Schedules: how one is declared, and how it is kept in the journal."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal, NamedTuple, Self, get_args

import ormsgpack

from towpath.common.duration import Duration
from towpath.common.text import did_you_mean, listing
from towpath.core.errors import DamagedJournalError, InvalidInputError, UnknownScheduleError
from towpath.core.names import check_name, is_storable
from towpath.core.plan import DEFAULT_NAMES
from towpath.core.superstep.commands import START
from towpath.core.values import Stored, are_equal
from towpath.engine.schedules.timing import checked_when, checked_zone, ticks_after
from towpath.journal.codec.decoding import decode_exactly
from towpath.journal.codec.encoding import Codec
from towpath.journal.leases import LeaseManager
from towpath.journal.protocols import RESERVED, Journal, Lease
from towpath.runtime.flow import Flow

KIND = "schedule"

CatchUp = Literal["all", "latest", "none"]
Overlap = Literal["queue", "skip", "allow"]

_ROOM_FOR_TIME = 40  # A run's id is its schedule's name and its time.


@dataclass(frozen=True, eq=False)
class Schedule:
    """At the top level of an APP file, `towpath worker` declares it. See `Engine.schedule`."""

    flow: Flow
    when: Duration
    _: KW_ONLY
    input: Mapping[str, Any] | None = None
    name: str | None = None
    tz: str = "UTC"
    catch_up: CatchUp = "latest"
    overlap: Overlap = "queue"

    def __post_init__(self) -> None:
        if not isinstance(self.flow, Flow):
            raise TypeError(f"A schedule needs a DAG or a compiled graph, not {self.flow!r:.80}.")
        for option, choices in (("catch_up", get_args(CatchUp)), ("overlap", get_args(Overlap))):
            if (given := getattr(self, option)) not in choices:
                raise InvalidInputError(
                    f"{option} is one of {listing(choices)}, not {given!r:.60}."
                )
        checked_when(self.when), checked_zone(self.tz)


class StoredSchedule(NamedTuple):
    name: str
    flow: str
    version: str
    input: bytes
    when: str | float
    tz: str
    catch_up: str
    overlap: str
    anchor: float  # When it was given this timing.
    cursor: float  # Every tick up to here has been dealt with.
    is_paused: bool = False
    last_run: str | None = None
    triggered: Sequence[Sequence[Any]] = ()  # Runs that were asked for: when, their ids, by whom.
    problem: str | None = None  # Why its next tick has made no run.
    paused_by: str | None = None  # Or, if it is not paused, resumed by.
    tasks: Sequence[str] = ()  # Of a flow that has no name to tell it by.

    @classmethod
    def of(cls, schedule: Schedule, journal: Journal) -> Self:
        plan = schedule.flow._plan
        now = math.floor(journal.clock._timestamp() * 1000) / 1000  # Ticks are whole milliseconds.
        limits = replace(plan.limits, name_length=max(plan.limits.name_length - _ROOM_FOR_TIME, 1))
        name = plan.name if schedule.name is None else schedule.name
        input = {} if schedule.input is None else schedule.input
        try:
            plan.check_input(input)
        except InvalidInputError as error:
            raise InvalidInputError(f"The input= of the schedule {name!r}: {error}") from None
        stored = Codec(plan.limits, portable=journal.is_durable).store(
            input, "the schedule's input"
        )
        return cls(
            name=check_name(name, "A schedule's name", limits, InvalidInputError),
            flow=plan.name,
            version=plan.version or "",
            input=stored.data,
            when=checked_when(schedule.when),
            tz=checked_zone(schedule.tz),
            catch_up=schedule.catch_up,
            overlap=schedule.overlap,
            anchor=now,
            cursor=now,
            tasks=sorted(plan.nodes) if plan.name in DEFAULT_NAMES else [],
        )

    def ticks(self, after: float) -> Iterator[float]:
        return ticks_after(self.when, self.tz, self.anchor, after)

    def save(self, journal: Journal, lease: Lease) -> None:
        due_at = None if self.is_paused else next(self.ticks(self.cursor), None)
        due_at = 0.0 if self.triggered else due_at
        journal.metadata.put(KIND, self.name, ormsgpack.packb(tuple(self)), due_at, lease)


def stored_schedules(
    journal: Journal, name: str | None = None, due: float | None = None
) -> list[StoredSchedule]:
    if name is not None and not is_storable(name):
        return []
    # A worker that looks for what is due must find the others, though one be damaged.
    notes = journal.metadata.find(KIND, name, due, skip_damaged=name is None and due is not None)
    return [StoredSchedule(*ormsgpack.unpackb(note)) for note in notes.values()]


def stored_schedule(journal: Journal, name: str) -> StoredSchedule:
    for found in stored_schedules(journal, name):
        return found
    known = journal.metadata.find(KIND)
    raise UnknownScheduleError(
        f"There is no schedule {name!r:.80} in {journal.name}."
        + (did_you_mean(name, known) or (f" It has {listing(known)}." if known else ""))
    )


def thread_of(name: str) -> str:
    """One process at a time changes or fires a schedule, under the lease of a thread of its own."""
    return f"{RESERVED}{KIND}:{name}"


def declare(leases: LeaseManager, schedule: Schedule) -> str:
    """Gives its name. One that is there already keeps its place in time, and stays paused."""
    journal = leases.journal
    new = StoredSchedule.of(schedule, journal)
    with leases.holding(thread_of(new.name)) as lease:
        try:
            stored = stored_schedules(journal, new.name)
        except DamagedJournalError:  # It is no longer known whether somebody had paused it.
            new._replace(is_paused=True).save(journal, lease)
            raise DamagedJournalError(
                f"The schedule {new.name!r} in {journal.name} was damaged. It has been declared "
                "anew, and is paused. Check its runs, and then resume it."
            ) from None
        for old in stored:
            _check_same_flow(old, new)
            new = new._replace(
                is_paused=old.is_paused,
                last_run=old.last_run,
                triggered=old.triggered,
                paused_by=old.paused_by,
            )
            if (old.when, old.tz) == (new.when, new.tz):
                new = new._replace(anchor=old.anchor, cursor=old.cursor)
            if are_equal(Stored(old.input, decode_exactly), Stored(new.input, decode_exactly)):
                new = new._replace(input=old.input)
            if new == old._replace(problem=None):
                return new.name
        new.save(journal, lease)
    return new.name


def _check_same_flow(old: StoredSchedule, new: StoredSchedule) -> None:
    """A flow with no name is taken for an edit of the old one if it has any of its tasks."""
    tasks = {*old.tasks} - {START}
    if old.flow != new.flow or (tasks and tasks.isdisjoint(new.tasks)):
        which = f"with the tasks {listing(sorted(tasks))}" if tasks else repr(old.flow)
        raise InvalidInputError(
            f"The schedule {new.name!r} is of the flow {which}. Give this one another name=..., "
            "or remove that one first."
        )
