"""Appending to a SQL journal, for many threads in one transaction."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from towpath.core.errors import DamagedJournalError, TowpathError
from towpath.core.status import AT_WORK
from towpath.journal.backends.sql.database import Database, Execute, RowError, insert_values
from towpath.journal.backends.sql.tables import (
    KEYS,
    REMARKS,
    RUNS,
    indexed,
    key_fields,
    key_from,
    name_digest,
    real,
    run_fields,
    run_search_fields,
    same,
)
from towpath.journal.committer import CommitQueue
from towpath.journal.protocols import (
    Append,
    KeyTakenError,
    KeyWrite,
    Lease,
    Remarks,
    RunRow,
    id_taken,
    lease_lost,
)

T = TypeVar("T")

IS_HELD = "key = ? AND fencing_token = ? AND owner IS NOT NULL"
INSERT_ENTRY = "INSERT INTO towpath_entries VALUES (?,?,?,?,?,?,?,?,?)"

_UPSERT_KEY = KEYS.upsert(keeping=["key"])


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
        # SQLite writes an index's page again even if its column is set to the same value.
        constant = ("id", "thread", "flow", "line", "name_digest", "thread_digest")
        self._upsert_run = RUNS.upsert(indexed(database, "id"), keeping=constant)
        self._is_elsewhere = (
            f"SELECT 1 FROM towpath_runs WHERE {same(database, 'id')} AND thread <> ?"
        )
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
        except (RowError, DamagedJournalError) as error:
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
            "SELECT key, fencing_token FROM towpath_threads "
            f"WHERE key IN ({keys}) AND owner IS NOT NULL"
        )
        return dict(execute(f"{query} ORDER BY key {self._for_update}", ()).fetchall())

    def _write_rest(self, execute: Execute, append: Append) -> TowpathError | None:
        """All checks come before the first write, so a refusal leaves the others' commit whole."""
        for run in append.runs:
            if append.entries and run.first_seq >= append.entries[0].seq:
                self._database.lock(execute, f"run {run.id}")
            if execute(self._is_elsewhere, (run.id, run.thread)).fetchone() is not None:
                return id_taken(run)
        if append.unchanged is not None:
            if not self._write_claims(execute, append.keys, append.unchanged):
                return KeyTakenError()
        elif append.keys and not self._write_keys(execute, append.keys):
            return KeyTakenError()
        for run in append.runs:
            execute(
                self._upsert_run, RUNS.row(*run_fields(run), *run_search_fields(run.id, run.thread))
            )
            if run.status not in AT_WORK:
                self._database.notify(execute)
        for batch in append.remarks:
            self._write_remarks(execute, batch)
        return None

    def _write_remarks(self, execute: Execute, batch: Remarks) -> None:
        rows = [
            REMARKS.row(batch.run, batch.kind, *it[:2], real(it.at), *it[3:]) for it in batch.new
        ]
        insert_values(execute, "towpath_remarks", rows, "ON CONFLICT DO NOTHING")
        if (outdated := batch.new[-1].number - batch.keep) > 0:
            execute(
                f"DELETE FROM towpath_remarks WHERE {same(self._database, 'run')} "
                "AND kind = ? AND number <= ?",
                (batch.run, batch.kind, outdated),
            )

    def _write_claims(self, execute: Execute, claims: Sequence[KeyWrite], run: RunRow) -> bool:
        """Write all of the claims, or none if one is refused or the run's row has changed."""
        execute("SAVEPOINT claims", ())
        # Keys are locked before runs, as in any other append.
        query = f"SELECT last_seq FROM towpath_runs WHERE {same(self._database, 'id')}"
        in_order = sorted(claims, key=lambda claim: claim.row.key)
        is_granted = all(self._write_keys(execute, [claim]) for claim in in_order) and (
            execute(f"{query} {self._for_update}", (run.id,)).fetchall() == [(run.last_seq,)]
        )
        if not is_granted:
            execute("ROLLBACK TO SAVEPOINT claims", ())
        execute("RELEASE SAVEPOINT claims", ())
        return is_granted

    def _write_keys(self, execute: Execute, writes: Sequence[KeyWrite]) -> bool:
        """False, with nothing written, if the claim among them is refused. There is at most one."""
        for row, is_claim in sorted(writes, key=lambda write: not write.is_claim):
            if is_claim:
                claim = f"{_UPSERT_KEY} WHERE towpath_keys.version = excluded.version - 1"
                new = row._replace(version=row.version + 1)
                if not execute(claim, KEYS.row(*key_fields(new))).rowcount:
                    return False
                continue
            query = f"{KEYS.select} WHERE name_digest = ? {self._for_update}"
            stored = execute(query, (name_digest(row.key),)).fetchone()
            # A damaged row stays so for other runs. This run's own book still gets the outcome.
            if stored and KEYS.is_intact(stored) and (old := key_from(stored)).run == row.run:
                new = old._replace(status=row.status, result=row.result, version=old.version + 1)
                execute(_UPSERT_KEY, KEYS.row(*key_fields(new)))
        return True


def _is_stored(execute: Execute, append: Append) -> bool:
    query = "SELECT 1 FROM towpath_entries WHERE thread = ? AND seq = ? AND checksum = ?"
    lasts = ((append.lease.key, it.seq, it.checksum) for it in append.entries[-1:])
    return any(execute(query, last).fetchone() is not None for last in lasts)
