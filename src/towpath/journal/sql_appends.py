"""Appending to a SQL journal. Appends that queue up during a commit share the next one."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import ormsgpack

from towpath.core.errors import JournalError, TowpathError
from towpath.core.status import AT_WORK
from towpath.journal.base import (
    Entry,
    KeyRow,
    KeyTakenError,
    KeyWrite,
    Lease,
    Remarks,
    RunRow,
    id_taken,
    lease_lost,
)
from towpath.journal.database import Database, Execute

RUN_COLUMNS = ", ".join(RunRow._fields)
KEY_COLUMNS = ", ".join(KeyRow._fields)
IS_HELD = "key = ? AND token = ? AND owner IS NOT NULL"
INSERT_ENTRY = "INSERT INTO towpath_entries VALUES (?,?,?,?,?,?,?,?,?)"

_ROWS_A_STATEMENT = 2000
_UPSERT_RUN = (
    f"INSERT INTO towpath_runs ({RUN_COLUMNS}) VALUES ({','.join('?' * len(RunRow._fields))}) "
    "ON CONFLICT (id) DO UPDATE SET status = excluded.status, updated_at = excluded.updated_at, "
    "last_seq = excluded.last_seq, version = excluded.version, wake_at = excluded.wake_at, "
    "may_ask = excluded.may_ask"
)


@dataclass(slots=True)
class Append:
    lease: Lease
    entries: Sequence[Entry]
    runs: Sequence[RunRow]
    keys: Sequence[KeyWrite]
    remarks: Sequence[Remarks]
    is_taken: bool = False
    is_done: bool = False
    was_tried: bool = False
    error: TowpathError | None = None


class Appender:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._fence = (
            f"SELECT 1 FROM towpath_threads WHERE {IS_HELD} {database.words['for_update']}"
        )
        self._waiting: list[Append] = []
        self._free_writers = database.writers
        self._turn = threading.Condition(threading.Lock())

    def append(self, mine: Append) -> None:
        batch: list[Append] = []
        try:
            with self._turn:
                self._waiting.append(mine)
                while not mine.is_done and (mine.is_taken or not self._free_writers):
                    self._turn.wait()
                if not mine.is_done:
                    batch, self._waiting = self._waiting, []
                    self._free_writers -= 1
                    for each in batch:
                        each.is_taken = True
            if batch:
                self._database.write(partial(self._insert_all, batch))
        except BaseException as error:
            cause = str(error) if isinstance(error, JournalError) else "A commit was interrupted."
            for each in batch:
                each.error = JournalError(cause)
            raise
        finally:
            with self._turn:
                self._free_writers += bool(batch)
                for each in batch:
                    each.is_done = True
                if not mine.is_taken:  # Its caller was interrupted while it queued.
                    self._waiting = [each for each in self._waiting if each is not mine]
                self._turn.notify_all()
        if mine.error is not None:
            raise mine.error

    def is_held(self, execute: Execute, lease: Lease) -> bool:
        """If so, it stays so until the commit."""
        return execute(self._fence, (lease.key, lease.token)).fetchone() is not None

    def _insert_all(self, batch: list[Append], execute: Execute) -> None:
        for append in sorted(batch, key=lambda it: it.lease.key):  # One order of locks for all.
            self._insert(execute, append)

    def _insert(self, execute: Execute, append: Append) -> None:
        """All checks come before the first write, so a refusal leaves the others' commit whole."""
        lease = append.lease
        is_held, append.error = self.is_held(execute, lease), None
        if append.was_tried and _is_stored(execute, append):
            return  # Only the acknowledgement was lost.
        append.was_tried = True
        if not is_held:
            append.error = lease_lost(lease)
            return
        for run in append.runs:
            if append.entries and run.first_seq >= append.entries[0].seq:
                self._database.lock(execute, f"run {run.id}")
            query = "SELECT 1 FROM towpath_runs WHERE id = ? AND thread <> ?"
            if execute(query, (run.id, run.thread)).fetchone() is not None:
                append.error = id_taken(run)
                return
        if append.keys and not _write_keys(execute, append.keys):
            append.error = KeyTakenError()
            return
        for entry in append.entries:
            execute(INSERT_ENTRY, (lease.key, *entry))
        for run in append.runs:
            execute(_UPSERT_RUN, (*run[:3], run.status.value, *run[4:-1], int(run.may_ask)))
            if run.status not in AT_WORK:
                self._database.notify(execute)
        for batch in append.remarks:
            _write_remarks(execute, batch)


def _is_stored(execute: Execute, append: Append) -> bool:
    query = "SELECT 1 FROM towpath_entries WHERE thread = ? AND seq = ? AND checksum = ?"
    lasts = ((append.lease.key, it.seq, it.checksum) for it in append.entries[-1:])
    return any(execute(query, last).fetchone() is not None for last in lasts)


def _write_remarks(execute: Execute, batch: Remarks) -> None:
    # Not a statement a row: beside a busy task each waits for the GIL, with the write lock held.
    for start in range(0, len(batch.new), _ROWS_A_STATEMENT):
        rows = batch.new[start : start + _ROWS_A_STATEMENT]
        places = ",".join(["(?,?,?,?,?,?,?,?)"] * len(rows))
        execute(
            f"INSERT INTO towpath_remarks VALUES {places} ON CONFLICT DO NOTHING",
            [value for row in rows for value in (batch.run, batch.kind, *row)],
        )
    if (outdated := batch.new[-1].number - batch.keep) > 0:
        execute(
            "DELETE FROM towpath_remarks WHERE run = ? AND kind = ? AND number <= ?",
            (batch.run, batch.kind, outdated),
        )


def _write_keys(execute: Execute, writes: Sequence[KeyWrite]) -> bool:
    """False, with nothing written, if the claim among them is refused. There is at most one."""
    for row, is_claim in sorted(writes, key=lambda write: not write.is_claim):
        if not is_claim:
            execute(
                "UPDATE towpath_keys SET status = ?, result = ?, version = version + 1 "
                "WHERE key = ? AND run = ?",
                (row.status, row.result, row.key, row.run),
            )
            continue
        changes = ", ".join(f"{column} = excluded.{column}" for column in KeyRow._fields[1:])
        claimed = execute(
            f"INSERT INTO towpath_keys AS held ({KEY_COLUMNS}) VALUES (?,?,?,?,?,?,?,?,?) "
            f"ON CONFLICT (key) DO UPDATE SET {changes} WHERE held.version = excluded.version - 1",
            (*row[:7], ormsgpack.packb(row.users), row.version + 1),
        )
        if not claimed.rowcount:
            return False
    return True
