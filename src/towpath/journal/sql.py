"""The journal in SQL. What differs between databases is behind `Database`."""

import re
import threading
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, Unpack

import ormsgpack

from towpath.core.errors import JournalError
from towpath.core.status import AT_WORK, ENDED, RunStatus
from towpath.journal.base import (
    Append,
    Entry,
    FlowId,
    Headcount,
    Holder,
    Journal,
    KeyRow,
    Lease,
    Remark,
    RunQuery,
    RunRow,
    first_token,
    lease_lost,
)
from towpath.journal.database import Database, Execute
from towpath.journal.schema import MIGRATIONS
from towpath.journal.sql_appends import (
    INSERT_ENTRY,
    IS_HELD,
    KEY_COLUMNS,
    RUN_COLUMNS,
    Appender,
)

_INLINE_PAYLOAD_BYTES = 16_384
_THREAD_KEY = "(SELECT key FROM towpath_threads WHERE id = ?)"
_RUN_TESTS = {
    **{column: f"{column} = ?" for column in ("id", "thread", "flow", "status")},
    "search": "(lower(id) LIKE lower(?) ESCAPE '!' OR lower(thread) LIKE lower(?) ESCAPE '!')",
    "since": "created_at >= ?",
    "until": "created_at < ?",
    "older_than": "key < (SELECT key FROM towpath_runs WHERE id = ?)",
}


class SqlJournal(Journal):
    is_durable = True

    def __init__(self, database: Database) -> None:
        self.name = database.name
        self._database = database
        self._now = database.words["now"]
        self._appender = Appender(database)
        if self._version(database.read) < len(MIGRATIONS):
            database.write(self._migrate)

    @property
    def identity(self) -> object:
        return self._database.address

    def holder(self, thread: str) -> Holder | None:
        rows = self._database.read(
            f"SELECT owner, expires_at - {self._now}, token FROM towpath_threads "
            "WHERE id = ? AND owner IS NOT NULL",
            (thread,),
        )
        return Holder(*rows[0]) if rows else None

    def claim(self, thread: str, owner: str, seconds: float, oust: str | None) -> Lease | None:
        statement = (
            "INSERT INTO towpath_threads AS held (id, token, owner, expires_at) "
            f"VALUES (?, ?, ?, {self._now} + ?) ON CONFLICT (id) DO UPDATE "
            "SET token = held.token + 1, owner = excluded.owner, expires_at = excluded.expires_at "
            f"WHERE held.owner IS NULL OR held.owner IN (?, excluded.owner) "
            f"OR held.expires_at <= {self._now}"
        )

        def take(execute: Execute) -> Lease | None:
            if not execute(statement, (thread, first_token(), owner, seconds, oust)).rowcount:
                return None
            held = execute("SELECT key, token FROM towpath_threads WHERE id = ?", (thread,))
            return Lease._make((thread, *held.fetchone(), seconds))

        return self._appender.write_along(take)

    def renew(self, leases: Sequence[Lease], seconds: float) -> None:
        statement = f"UPDATE towpath_threads SET expires_at = {self._now} + ? WHERE {IS_HELD}"
        in_order = sorted(leases, key=lambda it: it.key)  # As appends lock them, or both deadlock.
        self._database.write(
            lambda execute: [execute(statement, (seconds, it.key, it.token)) for it in in_order]
        )

    def release(self, lease: Lease) -> None:
        statement = f"UPDATE towpath_threads SET owner = NULL WHERE {IS_HELD}"
        self._appender.write_along(lambda execute: execute(statement, (lease.key, lease.token)))

    def append(self, append: Append) -> None:
        [error] = self._appender.append_all([append])
        if error is not None:
            raise error

    def append_all(self, appends: Sequence[Append]) -> list[BaseException | None]:
        return self._appender.append_all(appends)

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

    def runs(self, *, limit: int | None = None, **query: Unpack[RunQuery]) -> list[RunRow]:
        wanted = {name: value for name, value in query.items() if value is not None}
        tests = ["may_ask = 1" if wanted.pop("may_ask", False) else "TRUE"]
        is_timed = wanted.pop("by_wake_time", False)
        tests += ["wake_at IS NOT NULL"] if is_timed else []
        tests += (_RUN_TESTS[name] for name in wanted)
        values = [it for name, value in wanted.items() for it in _parameters(name, value)]
        rows = self._database.read(
            f"SELECT {RUN_COLUMNS} FROM towpath_runs WHERE {' AND '.join(tests)} "
            f"ORDER BY {'wake_at' if is_timed else 'key DESC'} LIMIT ?",
            (*values, min(2**62 if limit is None else limit, 2**62)),
        )
        return list(map(_run, rows))

    def census(self, status: RunStatus | None = None) -> list[Headcount]:
        rows = self._database.read(
            "SELECT flow, status, count(*), min(updated_at), max(updated_at) FROM towpath_runs "
            f"{'' if status is None else 'WHERE status = ?'} GROUP BY flow, status",
            () if status is None else (status.value,),
        )
        return [Headcount(flow, RunStatus(status), *rest) for flow, status, *rest in rows]

    def remarks(self, run: str, kind: str, after: int = 0) -> list[Remark]:
        rows = self._database.read(
            f"SELECT {', '.join(Remark._fields)} FROM towpath_remarks "
            "WHERE run = ? AND kind = ? AND number > ? ORDER BY number",
            (run, kind, after),
        )
        return list(map(Remark._make, rows))

    def last_remark(self, run: str, kind: str) -> int:
        query = "SELECT max(number) FROM towpath_remarks WHERE run = ? AND kind = ?"
        return self._database.read(query, (run, kind))[0][0] or 0

    def _timers(self, flows: Collection[FlowId], now: float, limit: int) -> list[RunRow]:
        return self._runs_of(flows, "wake_at <= ? ORDER BY wake_at", (now,), limit)

    def _queued(self, flows: Collection[FlowId], limit: int) -> list[RunRow]:
        clauses = (
            "status = 'queued' AND NOT EXISTS (SELECT 1 FROM towpath_runs AS earlier "
            "WHERE earlier.line = run.line AND earlier.key < run.key "
            f"AND earlier.status NOT IN {_among(ENDED)}) ORDER BY updated_at, key"
        )
        return self._runs_of(flows, clauses, (), limit)

    def _runs_of(
        self, flows: Collection[FlowId], clauses: str, parameters: Sequence[Any], limit: int
    ) -> list[RunRow]:
        # With `|| ''` no planner takes the index of flows, which has all their runs.
        is_one = "flow || '' = ? AND coalesce(version = ?, TRUE)"
        is_own = " OR ".join([is_one] * len(flows)) or "FALSE"
        rows = self._database.read(
            f"SELECT {RUN_COLUMNS} FROM towpath_runs AS run WHERE ({is_own}) AND {clauses} LIMIT ?",
            (*(part for flow in flows for part in flow), *parameters, limit),
        )
        return list(map(_run, rows))

    def at_work(self) -> list[tuple[RunRow, Holder | None]]:
        rows = self._database.read(
            f"SELECT {', '.join(f'run.{column}' for column in RunRow._fields)}, held.owner, "
            f"held.expires_at - {self._now}, held.token "
            "FROM towpath_runs AS run JOIN towpath_threads AS held "
            f"ON held.id = run.thread WHERE run.status IN {_among(AT_WORK)} ORDER BY run.key",
            (),
        )
        return [
            (_run(run), owner and Holder(owner, left, token)) for *run, owner, left, token in rows
        ]

    def next_timer(self, after: float) -> float | None:
        [times] = self._database.read(
            "SELECT (SELECT min(wake_at) FROM towpath_runs WHERE wake_at > ?), "
            "(SELECT min(due_at) FROM towpath_notes WHERE due_at > ?)",
            (after, after),
        )
        return min((at for at in times if at is not None), default=None)

    def watch(self, ring: Callable[[], object], stop: threading.Event) -> None:
        self._database.watch(ring, stop)

    def notes(
        self, kind: str, name: str | None = None, due: float | None = None
    ) -> dict[str, bytes]:
        filters = {"kind = ?": kind, "name = ?": name, "due_at <= ?": due}
        wanted = {test: value for test, value in filters.items() if value is not None}
        query = f"SELECT name, note FROM towpath_notes WHERE {' AND '.join(wanted)} ORDER BY name"
        return dict(self._database.read(query, [*wanted.values()]))

    def put_note(
        self,
        kind: str,
        name: str,
        note: bytes | None,
        due_at: float | None = None,
        lease: Lease | None = None,
    ) -> None:
        def put(execute: Execute) -> None:
            if lease is not None and not self._appender.is_held(execute, lease):
                raise lease_lost(lease)
            if note is None:
                execute("DELETE FROM towpath_notes WHERE kind = ? AND name = ?", (kind, name))
                return
            execute(
                "INSERT INTO towpath_notes VALUES (?,?,?,?) ON CONFLICT (kind, name) DO UPDATE "
                "SET due_at = excluded.due_at, note = excluded.note",
                (kind, name, due_at, note),
            )
            if due_at is not None:
                self._database.notify(execute)

        self._database.write(put)

    def forget_key(self, row: KeyRow) -> None:
        statement = "DELETE FROM towpath_keys WHERE key = ? AND version = ?"
        self._database.write(lambda execute: execute(statement, (row.key, row.version)))

    def key(self, key: str) -> KeyRow | None:
        rows = self._database.read(f"SELECT {KEY_COLUMNS} FROM towpath_keys WHERE key = ?", (key,))
        return KeyRow._make(rows[0])._replace(users=ormsgpack.unpackb(rows[0][7])) if rows else None

    def post(self, thread: str, id: str, message: bytes) -> None:
        statement = (
            "INSERT INTO towpath_mail (id, thread, message) VALUES (?,?,?) ON CONFLICT DO NOTHING"
        )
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
            if not self._appender.is_held(execute, lease):
                raise lease_lost(lease)
            execute("DELETE FROM towpath_entries WHERE thread = ?", (lease.key,))
            execute(
                "DELETE FROM towpath_remarks "
                "WHERE run IN (SELECT id FROM towpath_runs WHERE thread = ?)",
                (lease.thread,),
            )
            execute("DELETE FROM towpath_runs WHERE thread = ?", (lease.thread,))
            execute("DELETE FROM towpath_mail WHERE thread = ?", (lease.thread,))
            execute("DELETE FROM towpath_threads WHERE key = ?", (lease.key,))

        self._database.write(delete)

    def excise(self, lease: Lease, gaps: Sequence[Entry], run_ids: Collection[str]) -> None:
        def replace(execute: Execute) -> None:
            if not self._appender.is_held(execute, lease):
                raise lease_lost(lease)
            for gap in gaps:
                execute(
                    "DELETE FROM towpath_entries WHERE thread = ? AND seq >= ? AND seq < ?",
                    (lease.key, gap.seq, gap.seq + gap.size),
                )
                execute(INSERT_ENTRY, (lease.key, *gap))
            for id in run_ids:
                execute("DELETE FROM towpath_runs WHERE id = ?", (id,))
                execute("DELETE FROM towpath_remarks WHERE run = ?", (id,))

        self._database.write(replace)

    def give_up_after(self, seconds: float) -> None:
        self._database.gives_up_at = time.monotonic() + seconds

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
        self._database.lock(execute, "schema")
        # Read again under the write lock: another process may have been first.
        version = self._version(lambda *query: list(execute(*query)))
        for migration in MIGRATIONS[version:]:
            for statement in migration:
                execute(statement.format_map(self._database.words), ())
        execute("UPDATE towpath_schema SET version = ?", (len(MIGRATIONS),))


def _run(row: Sequence[Any]) -> RunRow:
    return RunRow._make(row)._replace(status=RunStatus(row[3]), may_ask=bool(row[-1]))


def _parameters(name: str, value: object) -> list[object]:
    if name == "search":
        return [f"%{re.sub('[!%_]', lambda sign: f'!{sign[0]}', str(value))}%"] * 2
    return [str(value) if isinstance(value, str) else value]


def _among(statuses: Collection[RunStatus]) -> str:
    return str(tuple(sorted(status.value for status in statuses)))
