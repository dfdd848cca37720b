"""A person's cancel, and word on an effect. They only record, so they need no user code."""

import os
from collections.abc import Callable
from copy import copy
from typing import Any

from towpath.common.text import did_you_mean, listing
from towpath.core.errors import InvalidInputError, RunConflictError
from towpath.core.events import (
    RECONCILED,
    RESOLVED,
    REUSED,
    Event,
    RunCompensating,
    RunEnded,
    RunQueued,
)
from towpath.core.names import check_by
from towpath.core.policies.limits import DEFAULT_LIMITS
from towpath.core.state.effects import EffectRecord, EffectState
from towpath.core.status import ENDED, RunStatus
from towpath.engine.read.reader import RunReader
from towpath.journal.codec.encoding import Codec
from towpath.journal.leases import LeaseManager
from towpath.journal.log.effects import EffectLogWriter
from towpath.journal.log.writer import ThreadWriter
from towpath.journal.protocols import ROOT, Lease
from towpath.runtime.opening.session import present_caller
from towpath.runtime.signals import Cancel, Letter, Resolve, as_message, is_resolvable
from towpath.system.clock import pauses
from towpath.system.process import process
from towpath.system.scheduler import scheduler

_LONGEST_REASON = 10_000


def record_cancel(leases: LeaseManager, run: RunReader, by: str | None, reason: str | None) -> None:
    if reason is not None:
        reason = str(reason)[:_LONGEST_REASON].encode(errors="backslashreplace").decode()

    def is_recorded(run: RunReader, is_idle: bool) -> bool:
        with run.cache.effect_state(run.row) as effect_state:
            if run.row.status is RunStatus.CANCELLED or effect_state.cancellation is not None:
                return True
        if run.row.status in ENDED:
            raise RunConflictError(
                f"Run {run.id!r} has {run.row.status}, so it cannot be cancelled."
            )
        return False

    def decision(run: RunReader, effect_state: EffectState) -> list[Event]:
        if run.row.status is RunStatus.COMPENSATING or run.ending() is not None:
            return []
        cleans_up = run.shape().cleans_up
        if not cleans_up and not effect_state.unresolved(is_undoing=True):
            return [RunEnded(RunStatus.CANCELLED, None, [])]
        return [] if run.row.status in (RunStatus.RUNNING, RunStatus.QUEUED) else [RunQueued()]

    _deliver(leases, run, Cancel(run.id, check_by(by), reason), is_recorded, decision)


def record_resolution(
    leases: LeaseManager,
    run: RunReader,
    key: str,
    done: bool,
    result: Any,
    by: str | None,
) -> None:
    journal = leases.journal
    if not isinstance(done, bool):
        raise InvalidInputError(f"done is True or False, not {done!r:.60}.")
    if result is not None and not done:
        raise InvalidInputError("What was not done has no result. Leave it out, or say done=True.")
    with run.cache.effect_state(run.row) as effect_state:
        before = copy(_find(run, effect_state, key))
    stored = Codec(DEFAULT_LIMITS, portable=journal.is_durable).store(result, "the result")
    letter = Resolve(run.id, before.key, done, stored.data, check_by(by))

    def is_recorded(run: RunReader, is_idle: bool) -> bool:
        with run.cache.effect_state(run.row) as effect_state:
            record = copy(effect_state.effects[before.key])
        if record.status is not before.status and (
            (record.how, record.by) == (RESOLVED, by) or record.how in (REUSED, RECONCILED)
        ):
            return True
        if not is_resolvable(record, is_idle or not run.is_held()):
            raise RunConflictError(
                f"The effect {record.key!r} has status {record.status}, so it needs no word."
            )
        return False

    def decision(run: RunReader, effect_state: EffectState) -> list[Event]:
        if run.row.status is not RunStatus.NEEDS_ATTENTION or effect_state.needs_a_person:
            return []
        ending = run.ending()
        return [RunQueued() if ending is None else RunCompensating(*ending)]

    _deliver(leases, run, letter, is_recorded, decision)


def _find(run: RunReader, effect_state: EffectState, wanted: str) -> EffectRecord:
    """By its key or, if that tells it from the others in doubt, by its name or its task."""
    if wanted in effect_state.effects:
        return effect_state.effects[wanted]
    matching = [it for it in effect_state.known_as(wanted) if is_resolvable(it, is_idle=True)]
    if len(matching) == 1:
        return matching[0]
    open = (
        record for record in effect_state.effects.values() if is_resolvable(record, is_idle=True)
    )
    keys = [record.key for record in matching or open]
    if matching:
        raise InvalidInputError(f"{wanted!r} fits several effects. Name one key: {listing(keys)}.")
    others = (
        f" Those in doubt are {listing(keys)}." if keys else " None of its effects is in doubt."
    )
    raise InvalidInputError(
        f"Run {run.id!r} has no effect with the key {wanted!r:.80}."
        + (did_you_mean(wanted, keys) or others)
    )


def _deliver(
    leases: LeaseManager,
    run: RunReader,
    letter: Letter,
    is_recorded: Callable[[RunReader, bool], bool],
    decision: Callable[[RunReader, EffectState], list[Event]],
) -> None:
    """If a process has the run, the letter is posted to it, and this waits until it is recorded."""
    journal, waits, receipt = leases.journal, pauses(), os.urandom(8).hex()
    is_posted, lease = False, None
    try:
        while not is_recorded(run := run.reread(), False):
            # A stream that this very caller reads is to hear of it, and not to give way.
            lease = leases.acquire(run.thread, present_caller() if is_posted else None)
            if lease is not None:
                if not is_recorded(run := run.reread(), True):
                    _record(lease, run, letter, decision)
                return
            if is_posted:
                scheduler().sleep(next(waits))
            else:
                journal.inbox.send(run.thread, receipt, as_message(letter))
                is_posted = True
                leases.notify_owner(run.thread)
    finally:
        if lease is not None:
            leases.release(lease)
        if is_posted:
            journal.inbox.delete(receipt)


def _record(
    lease: Lease,
    run: RunReader,
    letter: Letter,
    decision: Callable[[RunReader, EffectState], list[Event]],
) -> None:
    writer = ThreadWriter(run.journal, lease)
    writer.run = run.row
    with run.cache.effect_state_to_write(run.row) as effect_state:
        letter.apply(EffectLogWriter(effect_state, run.id, writer), is_idle=True)
        if events := decision(run, effect_state):
            writer.stage(ROOT, events)
        writer.commit()
    has_just_ended = writer.run.status is RunStatus.CANCELLED and run.row.status not in ENDED
    if process.metrics is not None and has_just_ended:
        process.metrics.run_ended(run.flow, RunStatus.CANCELLED)
