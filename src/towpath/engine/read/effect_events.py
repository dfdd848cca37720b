"""The events of a run's book, told as public events."""

from typing import Any

from towpath.core import events as stored
from towpath.core.state.effects import EffectState
from towpath.journal.state.deltas import SET


def tell(effect_state: EffectState, event: stored.EffectLogEvent) -> dict[str, Any] | None:
    """It is added to the book. None for an event that is of no interest to a reader."""
    effect_state.add(event)
    if isinstance(event, stored.CancelRequested):
        return {"by": event.by, "detail": event.reason or ""}
    if not isinstance(event, stored.EffectEvent) or getattr(event, "is_reused", False):
        return None
    record = effect_state.effects[event.key]
    how = how_it_came(record.how, record.by)
    fields = {
        "task": record.intent.task,
        "effect": record.key,
        "outcome": record.status,
        "error": getattr(event, "failure", None),
        "detail": f"{record.intent.name}, {how}" if how else record.intent.name,
        "by": record.by if record.how == stored.RESOLVED else None,
    }
    if isinstance(event, stored.EffectCompleted):
        return fields | {"_changes": {"result": (SET, event.result)}}
    return fields


def how_it_came(how: str, by: str | None) -> str:
    if by is None:
        return how
    return f"{how} {_WHO.get(how, 'by run')} {by}"


_WHO = {stored.RESOLVED: "by", stored.REUSED: "from run", stored.HANDED_OVER: "to run"}
