"""A run's book, as a reader is shown it."""

from towpath.core.events import CancelRequested
from towpath.core.state.effects import EffectRecord
from towpath.core.status import RunStatus
from towpath.core.values import loaded
from towpath.engine.read.effect_events import how_it_came
from towpath.engine.read.results import verdict_of
from towpath.engine.records import Cancellation, EffectInfo
from towpath.journal.log.effects import read_effect_state
from towpath.journal.log.reader import ThreadReader
from towpath.journal.protocols import RunRow, effect_log_scope
from towpath.runtime.signals import is_resolvable
from towpath.system.clock import moment


def effects_of(reader: ThreadReader, run: RunRow) -> list[EffectInfo]:
    effect_state = read_effect_state(reader, run.id)
    stuck = {record.key for record in effect_state.blocking()}
    if run.status is RunStatus.NEEDS_ATTENTION:
        is_undoing = verdict_of(reader, run) is not None
        loose = effect_state.unresolved(is_undoing) if is_undoing or not stuck else ()
        stuck.update(record.key for record in loose if is_resolvable(record, is_idle=True))
    return [_described(record, record.key in stuck) for record in effect_state.effects.values()]


def cancellation_of(reader: ThreadReader, run: RunRow) -> Cancellation | None:
    for _, entry, event in reader.forwards(effect_log_scope(run.id)):
        if isinstance(event, CancelRequested):
            return Cancellation(by=event.by, reason=event.reason, at=moment(entry.at))
    return None


def _described(record: EffectRecord, needs_attention: bool) -> EffectInfo:
    args, kwargs = loaded(record.intent.arguments)
    return EffectInfo(
        key=record.key,
        name=record.intent.name,
        task=record.intent.task,
        status=record.status,
        idempotency_key=record.idempotency_key,
        args=args,
        kwargs=kwargs,
        result=loaded(record.result),
        error=record.failure,
        needs_attention=needs_attention,
        detail=how_it_came(record.how, record.by),
    )
