"""The journal in SQL. What differs between databases is behind `Database`."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, TypeVar

import ormsgpack

from towpath.core.errors import JournalError, TowpathError
from towpath.core.status import RunStatus
from towpath.journal.base import (
    Entry,
    Holder,
    Journal,
    KeyRow,
    KeyTakenError,
    KeyWrite,
    Lease,
    RunRow,
    id_taken,
    lease_lost,
)
from towpath.journal.schema import MIGRATIONS

T = TypeVar("T")
Execute = Callable[[str, Sequence[Any]], Any]
"""Runs one statement, with `?` for each parameter, and gives a cursor."""

_INLINE_PAYLOAD_BYTES = 16_384
_RUN_COLUMNS = ", ".join(RunRow._fields)
_KEY_COLUMNS = ", ".join(KeyRow._fields)
_IS_HELD = "key = ? AND token = ? AND owner IS NOT NULL"
_THREAD_KEY = "(SELECT key FROM towpath_threads WHERE id = ?)"


class Database(Protocol):
    name: str
    words: ClassVar[Mapping[str, str]]
    """`serial` and `bytes` for the schema, `now` in Unix seconds, and `has_table` as a query."""

    def read(self, query: str, parameters: Sequence[Any]) -> list[Any]: ...

    def write(self, transaction: Callable[[Execute], T]) -> T:
        """Run the function in one transaction, and commit it durably."""

    def close(self) -> None: ...


@dataclass(slots=True)
class _Append:
    lease: Lease
    entries: Sequence[Entry]
    runs: Sequence[RunRow]
    keys: Sequence[KeyWrite]
    is_done: bool = False
    error: TowpathError | None = None


class SqlJournal(Journal):
    is_durable = True

    def __init__(self, database: Database) -> None:
        self.name = database.name
        self._database = database
        self._now = database.words["now"]
        self._waiting: list[_Append] = []
        self._committing = threading.Lock()
        if self._version(database.read) < len(MIGRATIONS):
            database.write(self._migrate)

    def holder(self, thread: str) -> Holder | None:
        rows = self._database.read(
            f"SELECT owner, expires_at - {self._now} FROM towpath_threads "
            "WHERE id = ? AND owner IS NOT NULL",
            (thread,),
        )
        return Holder(*rows[0]) if rows else None

    def claim(self, thread: str, owner: str, seconds: float, oust: str | None) -> Lease | None:
        statement = (
            "INSERT INTO towpath_threads AS held (id, token, owner, expires_at) "
            f"VALUES (?, 1, ?, {self._now} + ?) ON CONFLICT (id) DO UPDATE "
            "SET token = held.token + 1, owner = excluded.owner, expires_at = excluded.expires_at "
            f"WHERE held.owner IS NULL OR held.owner = ? OR held.expires_at <= {self._now}"
        )

        def take(execute: Execute) -> Lease | None:
            if not execute(statement, (thread, owner, seconds, oust)).rowcount:
                return None
            held = execute("SELECT key, token FROM towpath_threads WHERE id = ?", (thread,))
            return Lease(thread, *held.fetchone())

        return self._database.write(take)

    def renew(self, leases: Sequence[Lease], seconds: float) -> None:
        statement = f"UPDATE towpath_threads SET expires_at = {self._now} + ? WHERE {_IS_HELD}"
        self._database.write(
            lambda execute: [execute(statement, (seconds, it.key, it.token)) for it in leases]
        )

    def release(self, lease: Lease) -> None:
        statement = f"UPDATE towpath_threads SET owner = NULL WHERE {_IS_HELD}"
        self._database.write(lambda execute: execute(statement, (lease.key, lease.token)))

    def append(
        self,
        lease: Lease,
        entries: Sequence[Entry],
        runs: Sequence[RunRow],
        keys: Sequence[KeyWrite] = (),
    ) -> None:
        """Whoever gets to commit takes along the appends that queued during the last commit."""
        mine = _Append(lease, entries, runs, keys)
        self._waiting.append(mine)
        with self._committing:
            if not mine.is_done:
                batch = self._waiting[:]
                del self._waiting[: len(batch)]
                self._commit(batch)
        if mine.error is not None:
            raise mine.error

    def _commit(self, batch: list[_Append]) -> None:
        def insert_all(execute: Execute) -> None:
            for each in batch:
                _insert(execute, each)

        try:
            self._database.write(insert_all)
        except BaseException as error:
            cause = str(error) if isinstance(error, JournalError) else "A commit was interrupted."
            for each in batch:
                each.error = JournalError(cause)
            raise
        finally:
            for each in batch:
                each.is_done = True

    def entries(
        self, thread: str, scope: str | None, first: int, last: int, backwards: bool, limit: int
    ) -> list[Entry]:
        in_scope = "" if scope is None else "AND scope = ? AND scope <> ''"
        rows = self._database.read(
            "SELECT seq, size, scope, at, link, checksum, events, "
            f"CASE WHEN length(payload) <= {_INLINE_PAYLOAD_BYTES} THEN payload END "
            f"FROM towpath_entries WHERE thread = {_THREAD_KEY} AND seq BETWEEN ? AND ? {in_scope} "
            f"ORDER BY seq {'DESC' if backwards else 'ASC'} LIMIT ?",
            (thread, first, last, *([] if scope is None else [scope]), limit),
        )
        return list(map(Entry._make, rows))

    def scopes(self, thread: str) -> list[str]:
        where = f"thread = {_THREAD_KEY} AND scope <> ''"
        rows = self._database.read(
            f"SELECT DISTINCT scope FROM towpath_entries WHERE {where}", (thread,)
        )
        return [scope for (scope,) in rows]

    def payload(self, thread: str, seq: int) -> bytes:
        query = f"SELECT payload FROM towpath_entries WHERE thread = {_THREAD_KEY} AND seq = ?"
        rows = self._database.read(query, (thread, seq))
        return bytes(rows[0][0]) if rows else b""

    def runs(
        self,
        *,
        id: str | None = None,
        thread: str | None = None,
        flow: str | None = None,
        status: RunStatus | None = None,
        limit: int | None = None,
    ) -> list[RunRow]:
        filters = {"id": id, "thread": thread, "flow": flow, "status": status}
        wanted = {column: str(value) for column, value in filters.items() if value is not None}
        where = " AND ".join(f"{column} = ?" for column in wanted) or "TRUE"
        rows = self._database.read(
            f"SELECT {_RUN_COLUMNS} FROM towpath_runs WHERE {where} ORDER BY key DESC LIMIT ?",
            (*wanted.values(), min(2**62 if limit is None else limit, 2**62)),
        )
        return [RunRow._make(row)._replace(status=RunStatus(row[3])) for row in rows]

    def key(self, key: str) -> KeyRow | None:
        rows = self._database.read(f"SELECT {_KEY_COLUMNS} FROM towpath_keys WHERE key = ?", (key,))
        return KeyRow._make(rows[0])._replace(users=ormsgpack.unpackb(rows[0][7])) if rows else None

    def post(self, thread: str, id: str, message: bytes) -> None:
        statement = "INSERT INTO towpath_mail (id, thread, message) VALUES (?,?,?)"
        self._database.write(lambda execute: execute(statement, (id, thread, message)))

    def mail(self, thread: str) -> dict[str, bytes]:
        query = "SELECT id, message FROM towpath_mail WHERE thread = ? ORDER BY key"
        return dict(self._database.read(query, (thread,)))

    def addressees(self) -> set[str]:
        return {thread for (thread,) in self._database.read("SELECT thread FROM towpath_mail", ())}

    def discard(self, id: str) -> None:
        statement = "DELETE FROM towpath_mail WHERE id = ?"
        self._database.write(lambda execute: execute(statement, (id,)))

    def erase(self, lease: Lease) -> None:
        def delete(execute: Execute) -> None:
            if not _is_held(execute, lease):
                raise lease_lost(lease)
            execute("DELETE FROM towpath_entries WHERE thread = ?", (lease.key,))
            execute("DELETE FROM towpath_runs WHERE thread = ?", (lease.thread,))
            execute("DELETE FROM towpath_mail WHERE thread = ?", (lease.thread,))

        self._database.write(delete)

    def close(self) -> None:
        self._database.close()

    def _version(self, read: Callable[[str, Sequence[Any]], list[Any]]) -> int:
        if not read(self._database.words["has_table"], ("towpath_schema",)):
            return 0
        version: int = read("SELECT version FROM towpath_schema", ())[0][0]
        if version > len(MIGRATIONS):
            raise JournalError(
                f"The journal {self.name} has format {version}, and this Towpath knows formats up "
                f"to {len(MIGRATIONS)}. Upgrade Towpath to open it. Nothing in it was changed."
            )
        return version

    def _migrate(self, execute: Execute) -> None:
        # Read again under the write lock: another process may have been first.
        version = self._version(lambda *query: list(execute(*query)))
        for migration in MIGRATIONS[version:]:
            for statement in migration:
                execute(statement.format_map(self._database.words), ())
        execute("UPDATE towpath_schema SET version = ?", (len(MIGRATIONS),))


def _is_held(execute: Execute, lease: Lease) -> bool:
    fence = execute(f"SELECT 1 FROM towpath_threads WHERE {_IS_HELD}", (lease.key, lease.token))
    return fence.fetchone() is not None


def _insert(execute: Execute, append: _Append) -> None:
    """All checks come before the first write, so a refusal leaves the others' commit whole."""
    lease = append.lease
    if not _is_held(execute, lease):
        append.error = lease_lost(lease)
        return
    for run in append.runs:
        query = "SELECT 1 FROM towpath_runs WHERE id = ? AND thread <> ?"
        if execute(query, (run.id, run.thread)).fetchone() is not None:
            append.error = id_taken(run)
            return
    if append.keys and not _write_keys(execute, append.keys):
        append.error = KeyTakenError()
        return
    for entry in append.entries:
        execute("INSERT INTO towpath_entries VALUES (?,?,?,?,?,?,?,?,?)", (lease.key, *entry))
    for run in append.runs:
        execute(
            f"INSERT INTO towpath_runs ({_RUN_COLUMNS}) VALUES (?,?,?,?,?,?,?,?) "
            "ON CONFLICT (id) DO UPDATE SET status = excluded.status, "
            "updated_at = excluded.updated_at, last_seq = excluded.last_seq",
            run._replace(status=run.status.value),  # type: ignore[arg-type]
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
            f"INSERT INTO towpath_keys AS held ({_KEY_COLUMNS}) VALUES (?,?,?,?,?,?,?,?,?) "
            f"ON CONFLICT (key) DO UPDATE SET {changes} WHERE held.version = excluded.version - 1",
            (*row[:7], ormsgpack.packb(row.users), row.version + 1),
        )
        if not claimed.rowcount:
            return False
    return True
