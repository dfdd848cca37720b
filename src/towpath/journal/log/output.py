"""A run's output on its way to the journal: log lines, stream chunks and the ids of spans.

Output is outside the chain of events, so that only the newest records need be kept. Each record
names the event that it came after, and is committed no later than the next one, so a reader can
merge the two.
"""

from collections import deque

from towpath.journal.protocols import Output, OutputBatch, OutputRecord

LOG, CHUNK, SPAN = "log", "chunk", "span"


class OutputBuffer:
    """The records that wait for a commit. It is guarded by the locks of its `ThreadWriter`."""

    def __init__(self, output: Output) -> None:
        self._output = output
        # All three are by run and kind.
        self._waiting: dict[tuple[str, str], deque[OutputRecord]] = {}
        self._added: dict[tuple[str, str], int] = {}
        self._added_by_earlier_owners: dict[tuple[str, str], int] = {}

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, run: str, kind: str, keep: int, record: OutputRecord) -> None:
        """Buffer a record. This never reads the journal, so it may be called on an event loop."""
        number = self._added[run, kind] = self._added.get((run, kind), 0) + 1
        waiting = self._waiting.setdefault((run, kind), deque(maxlen=keep))
        waiting.append(record._replace(number=number))

    def take(self) -> list[OutputBatch]:
        """Empty the buffer, and return batches that still have to be `renumbered`."""
        waiting, self._waiting = self._waiting, {}
        return [OutputBatch(*key, new, new.maxlen or 0) for key, new in waiting.items()]

    def renumbered(self, batch: OutputBatch) -> OutputBatch:
        """Number the records on from those that are stored, which may read the journal."""
        if (key := (batch.run, batch.kind)) not in self._added_by_earlier_owners:
            self._added_by_earlier_owners[key] = self._output.last_number(*key)
        before = self._added_by_earlier_owners[key]
        return batch._replace(new=[it._replace(number=before + it.number) for it in batch.new])
