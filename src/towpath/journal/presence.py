"""Which workers a journal has, so that a run that none of them can take is shown as such."""

import time
from collections.abc import Collection
from typing import NamedTuple

import ormsgpack

from towpath.core.status import AT_WORK, RunStatus
from towpath.journal.leases import is_gone
from towpath.journal.protocols import FlowId, Journal, RunRow

KIND = "worker"
EVERY_SECONDS = 10.0
_GONE_AFTER_SECONDS = 45.0


class Presence(NamedTuple):
    seen_at: float
    flows: Collection[FlowId]
    refused: Collection[str]  # Runs of those flows that it has found it cannot carry on.


def announce(
    journal: Journal, owner: str, flows: Collection[FlowId], refused: Collection[str]
) -> None:
    journal.metadata.put(KIND, owner, ormsgpack.packb((time.time(), [*flows], [*refused])))


def expiry_of(note: bytes) -> float:
    """Return when an announcement stops counting, which for a damaged one is long ago."""
    try:
        return float(ormsgpack.unpackb(note)[0]) + _GONE_AFTER_SECONDS
    except (ValueError, TypeError, LookupError):
        return 0.0


def workers_of(journal: Journal, tidy: bool = False) -> list[Presence]:
    present = []
    for owner, note in journal.metadata.find(KIND, skip_damaged=True).items():
        seen_at, flows, refused = ormsgpack.unpackb(note)
        if time.time() < expiry_of(note) and not is_gone(owner):
            present.append(Presence(seen_at, {(name, version) for name, version in flows}, refused))
        elif tidy:
            journal.metadata.put(KIND, owner, None)
    return present


def lacks_worker(run: RunRow, is_held: bool, workers: Collection[Presence]) -> bool:
    """It needs a worker, now or at its timer, and none can take it."""
    is_left = run.status in AT_WORK and not is_held
    needs_one = is_left or run.status is RunStatus.QUEUED or run.wake_at is not None
    return needs_one and not any(
        run.belongs_to(it.flows) and run.id not in it.refused for it in workers
    )
