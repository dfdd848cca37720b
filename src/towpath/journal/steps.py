"""A state graph's history: each checkpoint, the state at it, and what happened next."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

from towpath.core.events import Checkpoint, Event, RunStarted
from towpath.journal.deltas import SET, Change, apply_changes, cost_of
from towpath.journal.entries import Recorded


@dataclass(slots=True)
class Step:
    seq: int
    at: float
    checkpoint: Checkpoint
    events: list[Event]  # From this checkpoint to the next, or to the start of the next run.
    started: RunStarted | None = None  # If this is a run's first checkpoint.


class History:
    """Steps, newest first. It reads no further back than it is asked to look."""

    def __init__(self, newest_first: Iterator[Recorded]) -> None:
        self._unread = _steps(newest_first)
        self._ahead: deque[Step] = deque()

    def __iter__(self) -> Iterator[Step]:
        """`state`, `cost` and `parent` are about the step that was yielded last."""
        while self._step(0) is not None:
            yield self._ahead[0]
            self._ahead.popleft()

    def newest(self) -> Step | None:
        return self._step(0)

    def parent(self) -> Step | None:
        return self._step(1)

    def state(self) -> dict[str, Any]:
        newest_first: dict[str, list[Change]] = {}
        for step in self._back_to_snapshot():
            for key, change in step.checkpoint.changes.items():
                changes = newest_first.setdefault(key, [])
                if not changes or changes[-1][0] != SET:
                    changes.append(change)
        return {key: apply_changes(reversed(changes)) for key, changes in newest_first.items()}

    def cost(self) -> int:
        """What it takes to read the state, in the units by which snapshots are spaced."""
        checkpoints = (step.checkpoint for step in self._back_to_snapshot())
        return sum(cost_of(each.changes, len(each.next) + len(each.sends)) for each in checkpoints)

    def _back_to_snapshot(self) -> Iterator[Step]:
        for step in list(self._ahead):
            yield step
            if step.checkpoint.whole:
                return
        while (older := self._step(len(self._ahead))) is not None:
            yield older
            if older.checkpoint.whole:
                return

    def _step(self, back: int) -> Step | None:
        while len(self._ahead) <= back:
            step = next(self._unread, None)
            if step is None:
                return None
            self._ahead.append(step)
        return self._ahead[back]


def _steps(newest_first: Iterator[Recorded]) -> Iterator[Step]:
    events: list[Event] = []
    for seq, entry, event in newest_first:
        if isinstance(event, Checkpoint):
            step = Step(seq, entry.at, event, events[::-1])
            if event.source == "input":
                started = next(newest_first).event
                assert isinstance(started, RunStarted)
                step.started = started
            yield step
            events = []
        elif isinstance(event, RunStarted):
            events = []  # Those were a DAG's, which had the thread in between.
        else:
            events.append(event)


def checkpoint_id(thread: str, seq: int) -> str:
    """Shaped like a UUID. A thread's ids sort by time, and each gives its event's number back."""
    return _uuid_shaped(f"{seq:012x}{_digest(thread)}")


def checkpoint_seq(thread: str, checkpoint: object) -> int | None:
    try:
        seq = int(str(checkpoint).replace("-", "")[:12], 16)
    except ValueError:
        return None
    return seq if checkpoint_id(thread, seq) == checkpoint else None


def task_id(thread: str, epoch: int, label: str) -> str:
    """The same over retries and resumes. `epoch` is the event that the task follows from."""
    return _uuid_shaped(_digest(f"{thread}\0{epoch}\0{label}"))


def _digest(text: str) -> str:
    return blake2b(text.encode(), digest_size=16).hexdigest()


def _uuid_shaped(digits: str) -> str:
    return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:32]}"
