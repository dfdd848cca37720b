"""What is recorded of a run as a whole, apart from any one flow in it. See `book.py`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from towpath.core.failure import Failure

Site = Sequence[str]
"""A task's place in its run. Unlike its id, it outlasts an update of the state."""

RECONCILED, RESOLVED, REUSED, HANDED_OVER = "reconciled", "resolved", "reused", "handed over"


class CancelRequested(NamedTuple):
    by: str | None
    reason: str | None


class EffectStarted(NamedTuple):
    """The intent, which is on disk before the call. With no journal, its values are not stored."""

    key: str
    name: str
    module: str
    task: str
    site: Site
    role: str
    arguments: Any
    generation: int  # Of a key that has been undone and used again.
    is_business: bool
    is_idempotent: bool
    can_reconcile: bool
    can_undo: bool
    timeout: float | None  # Its task's, which its compensation inherits.
    was_in_doubt: bool = False  # An earlier call may have taken hold.
    is_reused: bool = False  # Another run has made the call, and its result follows at once.
    is_settling: bool = False  # The run is closing, and is finding out about an earlier call.
    instance: str = ""  # These four tell the effect from its namesakes. See `declarations.py`.
    fingerprint: str = ""
    is_told_apart: bool = False
    is_sole: bool = True


class EffectCompleted(NamedTuple):
    key: str
    result: Any
    how: str = ""  # RECONCILED, RESOLVED or REUSED, if the call itself did not tell.
    by: str | None = None  # The person, or the other run.


class EffectFailed(NamedTuple):
    """It is known not to have happened."""

    key: str
    failure: Failure | None
    how: str = ""
    by: str | None = None


class EffectLost(NamedTuple):
    """Nobody knows whether it happened."""

    key: str
    failure: Failure


class EffectRedeclared(NamedTuple):
    """The code at hand can settle the effect's doubt otherwise than the code that called it."""

    key: str
    is_idempotent: bool
    can_reconcile: bool


class CompensationStarted(NamedTuple):
    key: str


class CompensationFailed(NamedTuple):
    key: str
    failure: Failure
    is_final: bool


class CompensationCompleted(NamedTuple):
    key: str
    how: str = ""  # RESOLVED, or HANDED_OVER to another run that relies on the effect.
    by: str | None = None


class BudgetUsed(NamedTuple):
    """The totals so far, of the flow at this site."""

    flow: str
    steps: int = 0
    seconds: float = 0.0
    retries: int = 0
    cost: float = 0.0
    tokens: int = 0


class RunCrashed(NamedTuple):
    """The run's owner has died. Its heir records this before it calls any of the run's code."""

    in_a_row: int  # Without the run getting past what was cut off.
    unexplained: int  # In a row, with no progress and no task or effect to charge them to.


class CrashesForgiven(NamedTuple):
    """The run has closed as far as it can, so a person's resume tries every effect afresh."""


EffectEvent = (
    EffectStarted
    | EffectCompleted
    | EffectFailed
    | EffectLost
    | CompensationStarted
    | CompensationFailed
    | CompensationCompleted
)
BookEvent = (
    CancelRequested | BudgetUsed | RunCrashed | CrashesForgiven | EffectRedeclared | EffectEvent
)
