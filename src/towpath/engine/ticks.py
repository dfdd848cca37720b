"""Turning a schedule's ticks into runs. A run's id is its tick's, so a tick cannot make two."""

from __future__ import annotations

import logging
from datetime import UTC, datetime
from itertools import islice, takewhile
from typing import TYPE_CHECKING, NamedTuple

from towpath.core.errors import JournalError, TowpathError
from towpath.core.status import ENDED
from towpath.engine.releases import version_for
from towpath.engine.schedules import StoredSchedule, holding, stored_schedules
from towpath.engine.timing import latest_tick
from towpath.execution.flow import Flow
from towpath.journal.codec.decoding import decode_exactly

if TYPE_CHECKING:
    from towpath.engine.engine import Engine

log = logging.getLogger("towpath.worker")

ON_TIME_SECONDS = 60.0
"""With `catch_up="none"`, a tick that is later than this has been missed."""

_MOST_AT_ONCE = 100


def fire_due(engine: Engine, now: float) -> bool:
    """Gives whether there is more to catch up on."""
    keeper, has_more = engine._keeper, False
    names = {name for name, _ in engine._flows.ids()}
    for seen in stored_schedules(keeper.journal, due=now):
        if seen.flow not in names:
            continue
        if any(_flow_for(engine, seen, tick) is None for tick in _due_ticks(seen, now)[:1]):
            continue
        with holding(keeper, seen.name, wait=False) as is_held:
            for schedule in stored_schedules(keeper.journal, seen.name, now) if is_held else ():
                has_more |= _fire(engine, schedule, now)
    return has_more


def run_id_for(schedule: StoredSchedule, tick: float) -> str:
    at = datetime.fromtimestamp(tick, UTC).replace(tzinfo=None)
    return f"{schedule.name}@{at.isoformat('T', 'milliseconds').removesuffix('.000')}Z"


class _Tick(NamedTuple):
    at: float
    id: str
    is_triggered: bool = False


def _due_ticks(schedule: StoredSchedule, now: float) -> list[_Tick]:
    times: list[float] = []
    if schedule.catch_up == "all" and not schedule.is_paused:
        times += islice(takewhile(now.__ge__, schedule.ticks(schedule.cursor)), _MOST_AT_ONCE)
    elif not schedule.is_paused:
        at = latest_tick(schedule.when, schedule.tz, schedule.anchor, schedule.cursor, now)
        if at is not None and (schedule.catch_up == "latest" or now - at <= ON_TIME_SECONDS):
            times.append(at)
    triggered = (_Tick(at, id, is_triggered=True) for at, id in schedule.triggered)
    return [*triggered, *(_Tick(at, run_id_for(schedule, at)) for at in times)]


def _flow_for(engine: Engine, schedule: StoredSchedule, tick: _Tick) -> Flow | None:
    """None leaves the tick to a worker that has the version that it is for."""
    version = version_for(engine._keeper.journal, schedule.flow, tick.id, schedule.version)
    is_here = (schedule.flow, version) in engine._flows.ids()
    return engine._flows.exactly(schedule.flow, version) if is_here else None


def _fire(engine: Engine, schedule: StoredSchedule, now: float) -> bool:
    journal, ticks = engine._keeper.journal, _due_ticks(schedule, now)
    for tick in ticks:
        if (flow := _flow_for(engine, schedule, tick)) is None:
            schedule.save(journal)
            return False
        if tick.is_triggered:
            schedule = schedule._replace(triggered=schedule.triggered[1:])
        else:
            schedule = schedule._replace(cursor=tick.at)
        if journal.runs(id=tick.id) or _make_run(engine, schedule, flow, tick):
            schedule = schedule._replace(last_run=tick.id)
    has_more = len(ticks) >= _MOST_AT_ONCE
    (schedule if has_more else schedule._replace(cursor=max(now, schedule.cursor))).save(journal)
    return has_more


def _make_run(engine: Engine, schedule: StoredSchedule, flow: Flow, tick: _Tick) -> bool:
    earlier = engine._keeper.journal.runs(id=schedule.last_run or "")
    # A run that was itself caught up on was not going at the time of the next missed tick.
    was_going = any(
        run.created_at <= tick.at and (run.status not in ENDED or run.updated_at > tick.at)
        for run in earlier
    )
    if schedule.overlap == "skip" and was_going and not tick.is_triggered:
        log.info("Tick %s is skipped: run %s had not ended.", tick.id, schedule.last_run)
        return False
    follows = None if schedule.overlap == "allow" else schedule.last_run
    settings = {"schedule": schedule.name, "scheduled_at": tick.at}
    try:
        engine._submit(flow, decode_exactly(schedule.input), tick.id, None, None, settings, follows)
    except JournalError:
        raise
    except TowpathError as error:
        log.error("Tick %s has made no run: %s", tick.id, error)
        return False
    return True
