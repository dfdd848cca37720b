"""Appending to a SQL journal, for many threads in one transaction."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import ormsgpack

from towpath.core.errors import TowpathError
from towpath.core.status import AT_WORK
from towpath.journal.base import (
    Append,
    KeyRow,
    KeyTakenError,
    KeyWrite,
    Lease,
    Remarks,
    RunRow,
    id_taken,
    lease_lost,
)
from towpath.journal.commit_queue import CommitQueue
from towpath.journal.database import Database, Execute, RowError, insert_values

T = TypeVar("T")

RUN_COLUMNS = ", ".join(RunRow._fields)
KEY_COLUMNS = ", ".join(KeyRow._fields)
IS_HELD = "key = ? AND token = ? AND owner IS NOT NULL"
INSERT_ENTRY = "INSERT INTO towpath_entries VALUES (?,?,?,?,?,?,?,?,?)"

_UPSERT_RUN = (
    f"INSERT INTO towpath_runs ({RUN_COLUMNS}) VALUES ({','.join('?' * len(RunRow._fields))}) "
    "ON CONFLICT (id) DO UPDATE SET status = excluded.status, updated_at = excluded.updated_at, "
    "last_seq = excluded.last_seq, version = excluded.version, wake_at = excluded.wake_at, "
    "may_ask = excluded.may_ask"
)


@dataclass(slots=True)
class _Pending:
    append: Append
    was_tried: bool = False
    error: TowpathError | None = None


@dataclass(slots=True)
class _Errand:
    transaction: Callable[[Execute], Any]
    result: Any = None
    error: TowpathError | None = None


class Appender:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._for_update = database.words["for_update"]
        self._fence = f"SELECT 1 FROM towpath_threads WHERE {IS_HELD} {self._for_update}"
        self._queue = CommitQueue[_Pending | _Errand](self._commit, database.writers)

    def append_all(self, appends: Sequence[Append]) -> list[BaseException | None]:
        batch = [*map(_Pending, appends)]
        self._queue.commit([*batch])
        return [pending.error for pending in batch]

    def write_along(self, transaction: Callable[[Execute], T]) -> T:
        """As `Database.write`, for a function that raises nothing of its own."""
        if self._database.writers > 1:  # In a shared commit, it would take its locks out of order.
            return self._database.write(transaction)
        errand = _Errand(transaction)
        self._queue.commit([errand])
        if errand.error is not None:
            raise errand.error
        return cast(T, errand.result)

    def is_held(self, execute: Execute, lease: Lease) -> bool:
        """If so, it stays so until the commit."""
        return execute(self._fence, (lease.key, lease.token)).fetchone() is not None

    def _commit(self, batch: list[_Pending | _Errand]) -> None:
        def write(execute: Execute) -> None:
            if appends := [it for it in batch if isinstance(it, _Pending)]:
                self._insert_all(appends, execute)
            for errand in batch:
                if isinstance(errand, _Errand):
                    errand.result = errand.transaction(execute)

        try:
            self._database.write(write)
        except RowError as error:
            if len(batch) == 1:
                batch[0].error = error
                return
            for each in batch:  # So that only the one at fault fails.
                self._commit([each])

    def _insert_all(self, batch: list[_Pending], execute: Execute) -> None:
        tokens = self._tokens(execute, [pending.append.lease for pending in batch])
        rows: list[Sequence[object]] = []
        for pending in sorted(batch, key=lambda it: it.append.lease.key):  # One order of locks.
            append, lease, pending.error = pending.append, pending.append.lease, None
            if pending.was_tried and _is_stored(execute, append):
                continue  # Only the acknowledgement was lost.
            pending.was_tried = True
            if tokens.get(lease.key) != lease.token:
                pending.error = lease_lost(lease)
            elif append.runs or append.keys or append.remarks:
                pending.error = self._write_rest(execute, append)
            if pending.error is None:
                rows += [(lease.key, *entry) for entry in append.entries]
        if len(rows) == 1:
            execute(INSERT_ENTRY, rows[0])
        elif rows:
            insert_values(execute, "towpath_entries", rows)

    def _tokens(self, execute: Execute, leases: list[Lease]) -> dict[int, int]:
        """By key, of the threads that have an owner. They stay so until the commit."""
        if len(leases) == 1:
            return {leases[0].key: leases[0].token} if self.is_held(execute, leases[0]) else {}
        keys = ",".join([f"{lease.key:d}" for lease in leases])
        query = (
            f"SELECT key, token FROM towpath_threads WHERE key IN ({keys}) AND owner IS NOT NULL"
        )
        return dict(execute(f"{query} ORDER BY key {self._for_update}", ()).fetchall())

    def _write_rest(self, execute: Execute, append: Append) -> TowpathError | None:
        """All checks come before the first write, so a refusal leaves the others' commit whole."""
        for run in append.runs:
            if append.entries and run.first_seq >= append.entries[0].seq:
                self._database.lock(execute, f"run {run.id}")
            query = "SELECT 1 FROM towpath_runs WHERE id = ? AND thread <> ?"
            if execute(query, (run.id, run.thread)).fetchone() is not None:
                return id_taken(run)
        if append.keys and not _write_keys(execute, append.keys):
            return KeyTakenError()
        for run in append.runs:
            execute(_UPSERT_RUN, (*run[:3], run.status.value, *run[4:-1], int(run.may_ask)))
            if run.status not in AT_WORK:
                self._database.notify(execute)
        for batch in append.remarks:
            _write_remarks(execute, batch)
        return None


def _is_stored(execute: Execute, append: Append) -> bool:
    query = "SELECT 1 FROM towpath_entries WHERE thread = ? AND seq = ? AND checksum = ?"
    lasts = ((append.lease.key, it.seq, it.checksum) for it in append.entries[-1:])
    return any(execute(query, last).fetchone() is not None for last in lasts)


def _write_remarks(execute: Execute, batch: Remarks) -> None:
    rows = [(batch.run, batch.kind, *row) for row in batch.new]
    insert_values(execute, "towpath_remarks", rows, "ON CONFLICT DO NOTHING")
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
