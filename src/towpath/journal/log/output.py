"""A run's output on its way to the journal: log lines, stream chunks and the ids of spans.

Output is outside the chain of events, so that only the newest records need be kept. Each record
names the event that it came after, and is committed no later than the next one, so a reader can
merge the two.

The log lines of an attempt that has failed are stored a second time, as a kind of their own, so
that other tasks' lines do not push them out. Each copy holds the number of its original.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Set

import ormsgpack

from towpath.journal.protocols import Output, OutputBatch, OutputRecord

LOG, FAILED_LOG, CHUNK, SPAN = "log", "failed log", "chunk", "span"

LINES_OF_A_FAILURE = 200
"""How many of a failed attempt's last lines are kept, so that it does not push out another's."""


def read_log(output: Output, run: str) -> list[OutputRecord]:
    """Return the run's newest log lines and those of its failed attempts, in order."""
    lines = {it.number: it for it in output.read(run, LOG)}
    for copy in output.read(run, FAILED_LOG) if lines and 1 not in lines else ():
        number, body = ormsgpack.unpackb(copy.body)
        lines[number] = copy._replace(number=number, body=body)
    return sorted(lines.values())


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

    def add(self, run: str, kind: str, keep: int, record: OutputRecord) -> OutputRecord:
        """Buffer a record. This never reads the journal, so it may be called on an event loop."""
        number = self._added[run, kind] = self._added.get((run, kind), 0) + 1
        waiting = self._waiting.setdefault((run, kind), deque(maxlen=keep))
        waiting.append(record := record._replace(number=number))
        return record

    def add_failed_lines(self, run: str, keep: int, lines: Iterable[OutputRecord]) -> None:
        """Buffer copies of log lines that have the numbers which `add` gave them."""
        for line in lines:
            body = ormsgpack.packb((line.number, line.body))
            self.add(run, FAILED_LOG, keep, line._replace(body=body))

    def add_crashed_lines(self, run: str, keep: int, attempts: Set[tuple[str, int]]) -> None:
        """Buffer copies of the lines that earlier owners stored for these tasks and attempts."""
        before, by_task = self._stored_before(run, LOG), defaultdict(list)
        for line in self._output.read(run, LOG) if before else ():
            if (line.task, line.attempt) in attempts:
                by_task[line.task].append(line._replace(number=line.number - before))
        for lines in by_task.values():
            self.add_failed_lines(run, keep, lines[-LINES_OF_A_FAILURE:])

    def take(self) -> list[OutputBatch]:
        """Empty the buffer, and return batches that still have to be `renumbered`."""
        waiting, self._waiting = self._waiting, {}
        return [OutputBatch(*key, new, new.maxlen or 0) for key, new in waiting.items()]

    def renumbered(self, batch: OutputBatch) -> OutputBatch:
        """Number the records on from those that are stored, which may read the journal."""
        before = self._stored_before(batch.run, batch.kind)
        new = [it._replace(number=before + it.number) for it in batch.new]
        if batch.kind == FAILED_LOG and (lines_before := self._stored_before(batch.run, LOG)):
            for at, copy in enumerate(new):
                number, body = ormsgpack.unpackb(copy.body)
                new[at] = copy._replace(body=ormsgpack.packb((lines_before + number, body)))
        return batch._replace(new=new)

    def _stored_before(self, run: str, kind: str) -> int:
        if (run, kind) not in self._added_by_earlier_owners:
            self._added_by_earlier_owners[run, kind] = self._output.last_number(run, kind)
        return self._added_by_earlier_owners[run, kind]
