"""The owner's side of a thread: numbering events, chaining them, and committing them."""

import os
import threading
from collections.abc import Collection, Sequence
from contextlib import suppress

from towpath.core.errors import JournalError, TowpathError
from towpath.core.events import (
    STATUS_EVENTS,
    Event,
    Pause,
    RunCompensating,
    RunEnded,
    RunMigrated,
    RunPaused,
    RunStarted,
    RunStopped,
    TaskAsked,
    run_status_after,
)
from towpath.core.status import RunStatus, move_run
from towpath.journal.log.entries import FIRST_LINK, pack
from towpath.journal.log.output import RemarkQueue
from towpath.journal.log.reader import ThreadReader
from towpath.journal.protocols import (
    ROOT,
    Append,
    Entry,
    Journal,
    KeyRow,
    KeyTakenError,
    KeyWrite,
    Lease,
    Remark,
    Remarks,
    RunRow,
    lease_lost,
)
from towpath.system.scheduler import scheduler

_INDEXED = STATUS_EVENTS | {RunMigrated, TaskAsked}
_LARGEST_PAYLOAD = 500_000_000  # Neither SQLite nor PostgreSQL takes a row of 1 GB.


class ThreadWriter:
    """Shared by a run's flow and those nested in it, so that they also share commits.

    After one failed write it refuses all others. What the machines believe is then ahead of the
    journal, and only a new reading of the journal can say where the run stands.
    """

    def __init__(self, journal: Journal, lease: Lease) -> None:
        self.run: RunRow | None = None
        self.journal = journal
        self._lease = lease
        self._pid = os.getpid()
        self._head = ThreadReader(journal, lease.thread).head()
        self._staged: list[Entry] = []
        self._runs: dict[str, RunRow] = {}
        self._keys: list[KeyWrite] = []
        self._remarks: RemarkQueue | None = None
        self._error: BaseException | None = None
        self._now = journal.clock._timestamp
        self.staging = threading.RLock()
        self._committing = threading.RLock()

    def stage(self, scope: str, events: Sequence[Event], new_run: str = "") -> int:
        """Add events to the next commit, and give the number of the first."""
        with self.staging:
            head = self._head
            seq, link = (1, FIRST_LINK) if head is None else (head.seq + head.size, head.checksum)
            entry = pack(events, seq, scope, self._now(), link)
            if len(entry.payload or b"") > _LARGEST_PAYLOAD and (half := len(events) // 2):
                del entry
                self.stage(scope, events[:half], new_run)
                self.stage(scope, events[half:], new_run)
                return seq
            if scope == ROOT and not _INDEXED.isdisjoint(map(type, events)):
                self._index(events, entry, new_run)
            self._staged.append(entry)
            self._head = entry
            return seq

    def stage_with_key(self, scope: str, events: Sequence[Event], row: KeyRow) -> None:
        with self.staging:
            self.stage(scope, events)
            self._keys.append(KeyWrite(row))

    def commit_claim(self, scope: str, events: Sequence[Event], row: KeyRow) -> bool:
        """Commit these events if the key's row is still of that version, and else none of them."""
        with self._committing, self.staging:
            if self._keys or self._remarks:  # Else they land after the claim, or are lost with it.
                self.commit()
            before = self._head, self._staged.copy(), self._runs.copy()
            self.stage(scope, events)
            self._keys.append(KeyWrite(row, is_claim=True))
            try:
                self.commit()
            except KeyTakenError:
                (self._head, self._staged, self._runs), self._error = before, None
                return False
            return True

    def commit_sharing(self, rows: Sequence[KeyRow], source: RunRow) -> None:
        """Commit all that is staged together with these claims on another run's effects.

        It raises `KeyTakenError`, and stores nothing, if a row or that run has changed meanwhile.
        """
        with self._committing:
            append = self._take()
            assert append is not None and not append.keys
            claims = [KeyWrite(row, is_claim=True) for row in rows]
            self.journal.append(append._replace(keys=claims, unchanged=source if rows else None))

    def commit(self) -> None:
        with self._committing:
            if self._error is not None:
                raise self._error
            try:
                if (append := self._take()) is not None:
                    self.journal.append(append)
            except BaseException as error:
                self._error = error
                raise

    @staticmethod
    def commit_all(writers: Collection["ThreadWriter"]) -> dict["ThreadWriter", BaseException]:
        """In one commit of the journal that they share. Gives the errors of those that failed."""
        taken: dict[ThreadWriter, Append] = {}
        in_order = sorted(set(writers), key=id)  # Or two such calls could wait for each other.
        for writer in in_order:
            writer._committing.acquire()
        try:
            for writer in in_order:
                try:
                    if writer._error is None and (append := writer._take()) is not None:
                        taken[writer] = append
                except JournalError as error:
                    writer.refuse(error)
            errors = in_order[0].journal.append_all([*taken.values()]) if taken else []
            for writer, refusal in zip(taken, errors, strict=True):
                if refusal is not None:
                    writer.refuse(refusal)
        except BaseException as error:
            for writer in in_order:
                writer.refuse(error)
        finally:
            failed = {writer: writer._error for writer in in_order if writer._error is not None}
            for writer in in_order:
                writer._committing.release()
        return failed

    def remark(self, run: str, kind: str, keep: int, task: str, attempt: int, body: bytes) -> bool:
        """Add it to the next commit. Gives whether it is the first that waits for one."""
        if os.getpid() != self._pid:  # A forked child has this writer, but not its lease or locks.
            return False
        with self.staging:
            if self._remarks is None:
                self._remarks = RemarkQueue(self.journal)
            is_first, head = not self._remarks, self._head
            seq = 0 if head is None else head.seq + head.size - 1
            self._remarks.add(run, kind, keep, Remark(0, seq, self._now(), task, attempt, body))
            return is_first

    def commit_remarks(self) -> None:
        """Without the events that wait. If that fails, the run's own next commit will say why."""
        with self._committing, suppress(JournalError):
            with self.staging:
                remarks = self._remarks.take() if self._remarks else None
            if remarks is not None:
                self.journal.append(Append(self._lease, remarks=self._numbered(remarks)))

    def held_until(self) -> float:
        """Return the scheduler's time before which nobody else can have taken the thread over."""
        asked_at, holder = scheduler().monotonic(), self.journal.holder(self._lease.thread)
        if holder is None or holder.token != self._lease.token:
            self.refuse(error := lease_lost(self._lease))
            raise error
        if holder.seconds_left <= 0:
            self.journal.renew([self._lease], self._lease.seconds)
        return asked_at + holder.seconds_left

    @property
    def head(self) -> Entry | None:
        """The thread's last entry, if the journal holds just what has been staged."""
        return self._head if not self._staged and self._error is None else None

    @property
    def checksum(self) -> bytes | None:
        return None if (head := self.head) is None else head.checksum

    @property
    def backlog(self) -> int:
        """How many entries wait for a commit."""
        return len(self._staged)

    def refuse(self, error: BaseException) -> None:
        """Make every later commit raise this."""
        self._error = self._error or error

    def let_go(self, reason: str) -> None:
        """Record, if the journal allows, that the run was stopped and did not crash."""
        with suppress(TowpathError):
            if self._error is None:
                self.commit()
        with self._committing, suppress(TowpathError):
            self.refuse(JournalError(f"The run was stopped: {reason}"))
            # An interrupted commit may have gone through, so only the journal knows its head.
            head = ThreadReader(self.journal, self._lease.thread).head()
            latest = self.journal.runs(thread=self._lease.thread, limit=1)
            if head and latest and latest[0].status is RunStatus.RUNNING and self.run is not None:
                seq = head.seq + head.size
                entry = pack([RunStopped(reason)], seq, ROOT, self._now(), head.checksum)
                self.journal.append(Append(self._lease, [entry]))

    def _take(self) -> Append | None:
        with self.staging:
            entries, self._staged = self._staged, []
            if entries and not (self._runs or self._keys or self._remarks):  # As at most steps.
                return Append(self._lease, entries)
            runs, self._runs = self._runs, {}
            keys, self._keys = self._keys, []
            remarks = self._remarks.take() if self._remarks else None
        if not entries and remarks is None:
            return None
        numbered = () if remarks is None else self._numbered(remarks)
        return Append(self._lease, entries, [*runs.values()], keys, numbered)

    def _numbered(self, remarks: list[Remarks]) -> list[Remarks]:
        assert self._remarks is not None
        return [*map(self._remarks.numbered, remarks)]

    def _index(self, events: Sequence[Event], entry: Entry, new_run: str) -> None:
        run, at = self.run, entry.at
        for event in events:
            if isinstance(event, RunStarted):
                thread = self._lease.thread
                run = RunRow(new_run, thread, event.flow, RunStatus.QUEUED, at, at, entry.seq, 0)
                run = run._replace(line=event.line)
            assert run is not None
            if isinstance(event, RunStarted | RunMigrated):
                run = run._replace(version=event.version or "")
            if type(event) in STATUS_EVENTS:
                run = run._replace(wake_at=getattr(event, "wake_at", None))
            run = run._replace(may_ask=_may_ask(run, event))
            if (status := run_status_after(event)) is not None and status is not run.status:
                run = run._replace(status=move_run(run.status, status))
        assert run is not None
        last_seq = entry.seq + entry.size - 1
        self.run = self._runs[run.id] = run._replace(updated_at=at, last_seq=last_seq)


def _may_ask(run: RunRow, event: Event) -> bool:
    if isinstance(event, RunPaused):
        return event.reason != Pause.TIMER
    if isinstance(event, TaskAsked):
        return run.may_ask or bool(event.questions)
    return run.may_ask and not isinstance(event, RunEnded | RunCompensating)
