"""A person's cancel, or word on an effect. Whoever holds the run's thread records it."""

from typing import NamedTuple

import ormsgpack

from towpath.core.events import (
    RESOLVED,
    CancelRequested,
    CompensationCompleted,
    EffectCompleted,
    EffectEvent,
    EffectFailed,
)
from towpath.core.state.effects import IN_DOUBT, EffectRecord, EffectStatus
from towpath.core.values import Stored
from towpath.journal.codec.decoding import decode_exactly
from towpath.journal.log.effects import EffectLogWriter
from towpath.runtime.context import RunContext

_E = EffectStatus


class Cancel(NamedTuple):
    run: str
    by: str | None
    reason: str | None

    def apply(self, effect_log: EffectLogWriter, is_idle: bool) -> bool:
        """Gives whether anything was recorded. `is_idle` says that no process runs the run."""
        is_first = effect_log.state.cancellation is None
        if is_first:
            effect_log.record(CancelRequested(self.by, self.reason))
        return is_first


class Resolve(NamedTuple):
    run: str
    key: str
    done: bool
    result: bytes
    by: str | None

    def apply(self, effect_log: EffectLogWriter, is_idle: bool) -> bool:
        record = effect_log.state.effects[self.key]
        if not is_resolvable(record, is_idle):
            return False
        if record.status not in IN_DOUBT:
            if self.done:
                effect_log.record(CompensationCompleted(self.key, RESOLVED, self.by))
            return True
        if effect_log.adopt_shared_outcome(record):
            return True
        event: EffectEvent = EffectFailed(self.key, None, RESOLVED, self.by)
        if self.done:
            event = EffectCompleted(
                self.key, Stored(self.result, decode_exactly), RESOLVED, self.by
            )
        # Other runs may have met the same doubt, and this settles it for them too.
        while record.intent.is_business and (row := effect_log.shared_row(self.key)) is not None:
            if row.status not in IN_DOUBT:
                break
            status, result = (_E.COMPLETED, self.result) if self.done else (_E.FAILED, None)
            if effect_log.claim(
                [event], row._replace(status=status.value, result=result, run=self.run)
            ):
                return True
        effect_log.record(event, updates_key=False)
        return True


Letter = Cancel | Resolve
_BY_TAG: dict[str, type[Letter]] = {"Cancel": Cancel, "Resolve": Resolve}  # The tags are stored.
_TAGS = {cls: tag for tag, cls in _BY_TAG.items()}


def is_resolvable(record: EffectRecord, is_idle: bool) -> bool:
    is_cut_off = is_idle and record.status in (_E.STARTED, _E.COMPENSATING)
    return is_cut_off or record.status in (_E.UNKNOWN, _E.COMPENSATION_FAILED)


def as_message(letter: Letter) -> bytes:
    return ormsgpack.packb({_TAGS[type(letter)]: tuple(letter)})


def read_letter(message: bytes) -> Letter | None:
    """None for an answer, which is the desk's to read."""
    content = ormsgpack.unpackb(message)
    if not isinstance(content, dict):
        return None
    [(tag, fields)] = content.items()
    return _BY_TAG[tag](*fields)


def drain_inbox(run: RunContext) -> bool:
    """Record the signals that others have sent to the run. Return whether its flows must look."""
    assert run.recorder is not None
    journal, has_news = run.recorder.writer.journal, False
    for receipt, message in journal.inbox.pending(run.recorder.reader.thread).items():
        letter = read_letter(message)
        with run.lock:
            if run.is_sealed:  # Its sender will find the thread free.
                break
            if letter is None:
                run.answers.read_answer(receipt, message)
            elif letter.run == run.id:
                has_news |= letter.apply(run.effect_log, is_idle=False)
        run.recorder.writer.commit()
        journal.inbox.delete(receipt)
    if has_news:
        run.notify()
    return has_news


def on_lease_poll(run: RunContext, has_mail: bool) -> None:
    """Read the inbox from the lease's thread, since the run's drivers may be busy with tasks."""
    # A cancel is told again and again, since a driver may have been between two tasks.
    if not (has_mail and drain_inbox(run)) and run.effects.cancellation is not None:
        run.notify()
