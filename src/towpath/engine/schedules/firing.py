"""Turning a schedule's ticks into runs. A run's id is its tick's, so a tick cannot make two."""

from __future__ import annotations

import logging
from datetime import UTC, datetime
from itertools import chain, count, islice, takewhile
from typing import TYPE_CHECKING, NamedTuple

from towpath.common.text import listing
from towpath.core.errors import DamagedJournalError, JournalError, TowpathError
from towpath.core.status import ENDED, RunStatus
from towpath.engine.releases import version_for
from towpath.engine.schedules.schedule import (
    StoredSchedule,
    stored_schedule,
    stored_schedules,
    thread_of,
)
from towpath.engine.schedules.timing import latest_tick
from towpath.journal.codec.decoding import decode_exactly
from towpath.journal.log.reader import ThreadReader
from towpath.journal.protocols import Journal, Lease
from towpath.runtime.flow import Flow
from towpath.system.scheduler import scheduler

if TYPE_CHECKING:
    from towpath.engine.engine import Engine

log = logging.getLogger("towpath.worker")

ON_TIME_SECONDS = 60.0
"""With `catch_up="none"`, a tick that is later than this has been missed."""

_MOST_AT_ONCE = 100
_OTHERS_TURN_SECONDS, _TROUBLE_SECONDS = 1.0, 60.0


class Ticker:
    """One worker's part in firing the schedules."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._troubled: dict[str, tuple[StoredSchedule, float]] = {}  # And until when.

    def fire_due(self, now: float) -> bool:
        """Gives whether there is more to catch up on."""
        journal, has_more = self._engine._leases.journal, False
        names = {name for name, _ in self._engine._flows.ids()}
        for seen in (it for it in stored_schedules(journal, due=now) if it.flow in names):
            was, until = self._troubled.get(seen.name, (None, 0.0))
            is_known = was == seen and scheduler().monotonic() < until
            try:
                has_more |= self._fire_if_own(seen, is_known, now)
            except DamagedJournalError as error:  # Such as its flow's release. The others go on.
                if not is_known:
                    self._note(seen, str(error))
        return has_more

    def _fire_if_own(self, seen: StoredSchedule, is_known: bool, now: float) -> bool:
        first = _due_ticks(seen, now)[:1]
        if first and _flow_for(self._engine, seen, first[0]) is None:
            if not is_known and now - first[0].at > _OTHERS_TURN_SECONDS:
                has = f", with the tasks {listing(seen.tasks)}" if seen.tasks else ""
                self._note(seen, f"no worker has taken the version that it is due for{has}")
        elif not (is_known and seen.problem):
            with self._engine._leases.holding_if_free(thread_of(seen.name)) as lease:
                return lease is not None and self._fire_under(lease, seen.name, now)
        return False

    def _fire_under(self, lease: Lease, name: str, now: float) -> bool:
        journal = self._engine._leases.journal
        for stored in stored_schedules(journal, name, now):
            after, has_more = _fire(self._engine, stored._replace(problem=None), now)
            after.save(journal, lease)
            if after.problem is not None:
                self._note(stored_schedule(journal, name), after.problem)
            return has_more
        return False

    def _note(self, schedule: StoredSchedule, problem: str) -> None:
        self._troubled[schedule.name] = (schedule, scheduler().monotonic() + _TROUBLE_SECONDS)
        log.error("Schedule %s is held up: %s", schedule.name, problem)


def run_id_for(schedule: StoredSchedule, tick: float) -> str:
    at = datetime.fromtimestamp(tick, UTC).replace(tzinfo=None)
    return f"{schedule.name}@{at.isoformat('T', 'milliseconds').removesuffix('.000')}Z"


class _Tick(NamedTuple):
    at: float
    id: str
    by: str | None = None
    is_triggered: bool = False


def _due_ticks(schedule: StoredSchedule, now: float) -> list[_Tick]:
    times: list[float] = []
    if schedule.catch_up == "all" and not schedule.is_paused:
        times += islice(takewhile(now.__ge__, schedule.ticks(schedule.cursor)), _MOST_AT_ONCE)
    elif not schedule.is_paused:
        at = latest_tick(schedule.when, schedule.tz, schedule.anchor, schedule.cursor, now)
        if at is not None and (schedule.catch_up == "latest" or now - at <= ON_TIME_SECONDS):
            times.append(at)
    triggered = (_Tick(*asked)._replace(is_triggered=True) for asked in schedule.triggered)
    return [*triggered, *(_Tick(at, run_id_for(schedule, at)) for at in times)]


def _flow_for(engine: Engine, schedule: StoredSchedule, tick: _Tick) -> Flow | None:
    """None leaves the tick to a worker that has the version that it is for."""
    version = version_for(engine._leases.journal, schedule.flow, tick.id, schedule.version)
    if schedule.tasks and version == schedule.version:
        return engine._flows.with_tasks(schedule.flow, version, schedule.tasks, schedule.name)
    is_here = (schedule.flow, version) in engine._flows.ids()
    return engine._flows.exactly(schedule.flow, version) if is_here else None


def _fire(engine: Engine, schedule: StoredSchedule, now: float) -> tuple[StoredSchedule, bool]:
    """Gives how it then stands, and whether more is due. A tick that fails here is not used up."""
    journal, ticks = engine._leases.journal, _due_ticks(schedule, now)
    for tick in ticks:
        if (flow := _flow_for(engine, schedule, tick)) is None:
            return schedule, False
        try:
            id, is_made = _id_for(journal, schedule, tick)
            if is_made or _make_run(engine, schedule, flow, tick._replace(id=id)):
                schedule = schedule._replace(last_run=id)
        except JournalError:
            raise
        except TowpathError as error:
            return schedule._replace(problem=str(error).encode(errors="replace").decode()), False
        if tick.is_triggered:
            schedule = schedule._replace(triggered=schedule.triggered[1:])
        else:
            schedule = schedule._replace(cursor=tick.at)
    has_more = len(ticks) >= _MOST_AT_ONCE
    return schedule if has_more else schedule._replace(cursor=max(now, schedule.cursor)), has_more


def _id_for(journal: Journal, schedule: StoredSchedule, tick: _Tick) -> tuple[str, bool]:
    """Return the id of the tick's run, and whether that run has been made.

    If somebody else has used the tick's id, for a run or a thread, the tick takes the next one.
    """
    id, numbers = tick.id, count(2)
    while others := journal.runs.find(id=id) or journal.runs.find(thread=id, limit=1):
        settings = ThreadReader(journal, others[0].thread).first_start_of(others[0]).settings.load()
        if settings.get("schedule") == schedule.name and "fork" not in settings:
            return id, True
        taken, id = id, f"{tick.id}~{next(numbers)}"
        log.warning("Schedule %s did not make %s, so its tick gets %s.", schedule.name, taken, id)
    return id, False


def _make_run(engine: Engine, schedule: StoredSchedule, flow: Flow, tick: _Tick) -> bool:
    if (
        schedule.overlap == "skip"
        and not tick.is_triggered
        and _was_busy(engine, schedule, tick.at)
    ):
        log.info("Tick %s is skipped: an earlier run had not ended.", tick.id)
        return False
    line = None if schedule.overlap == "allow" else schedule.name
    settings = {"schedule": schedule.name, "scheduled_at": tick.at}
    engine._submit(
        flow, decode_exactly(schedule.input), tick.id, None, None, settings, line, tick.by
    )
    return True


def _was_busy(engine: Engine, schedule: StoredSchedule, at: float) -> bool:
    """A run that was itself caught up on was not going at the time of the next missed tick."""
    journal = engine._leases.journal
    last = [run for run in journal.runs.find(id=schedule.last_run or "") if run.updated_at > at]
    open = (journal.runs.find(status=it, flow=schedule.flow) for it in RunStatus if it not in ENDED)
    own = (run for runs in open for run in runs if run.line == schedule.name)
    return any(run.created_at <= at for run in chain(last, own))
