"""Remarks on their way to the journal: log lines, a stream's chunks, and spans' ids.

They are outside the chain of events, so that only the newest need be kept. Each notes the event
that it came after, and is committed no later than the next one, so a reader can merge the two.
"""

from collections import deque

from towpath.journal.protocols import Journal, Remark, Remarks

LOG, CHUNK, SPAN = "log", "chunk", "span"


class RemarkQueue:
    """Its writer's locks guard it."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._waiting: dict[tuple[str, str], deque[Remark]] = {}
        self._made: dict[tuple[str, str], int] = {}
        self._made_before: dict[tuple[str, str], int] = {}  # By the run's earlier owners.

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, run: str, kind: str, keep: int, remark: Remark) -> None:
        number = self._made[run, kind] = self._made.get((run, kind), 0) + 1
        waiting = self._waiting.setdefault((run, kind), deque(maxlen=keep))
        waiting.append(remark._replace(number=number))

    def take(self) -> list[Remarks]:
        waiting, self._waiting = self._waiting, {}
        return [Remarks(*key, new, new.maxlen or 0) for key, new in waiting.items()]

    def numbered(self, batch: Remarks) -> Remarks:
        """This may read the journal, which `add` must not: it may be called on an event loop."""
        if (key := (batch.run, batch.kind)) not in self._made_before:
            self._made_before[key] = self._journal.last_remark(*key)
        before = self._made_before[key]
        return batch._replace(new=[it._replace(number=before + it.number) for it in batch.new])
