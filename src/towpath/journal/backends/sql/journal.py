"""The journal in SQL. What differs between databases is behind `Database`."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import Any, Unpack

from towpath.core.names import is_storable
from towpath.core.status import AT_WORK, ENDED, RunStatus
from towpath.journal.backends.sql.appends import INSERT_ENTRY, IS_HELD, Appender
from towpath.journal.backends.sql.database import Database, Execute
from towpath.journal.backends.sql.tables import (
    ITEMS,
    KEYS,
    MAIL,
    NOTES,
    REMARKS,
    RUNS,
    STATUSES,
    Table,
    damaged,
    indexed,
    key_from,
    name_digest,
    real,
    run_from,
    same,
)
from towpath.journal.backends.sql.upgrading import upgrade
from towpath.journal.protocols import (
    END_OF_THREAD,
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
    folded,
    lease_lost,
)

log = logging.getLogger("towpath.worker")

_INLINE_PAYLOAD_BYTES = 16_384


class SqlJournal(Journal):
    is_durable = True

    def __init__(self, database: Database) -> None:
        self.name = database.name
        self._database = database
        self._now = database.words["now"]
        self._appender = Appender(database)
        self._same = cache(partial(same, database))
        self._thread_key = f"(SELECT key FROM towpath_threads WHERE {self._same('id')})"
        self._is_note = f"(kind = ? AND {self._same('name')} OR name_digest = ?)"
        self._run_tests = {
            "id": f"({self._same('id')} OR name_digest = ?)",
            "thread": self._same("thread"),
            "thread_digest": "thread_digest = ?",
            "flow": self._same("flow"),
            "status": "status = ?",
            "search": f"{database.words['position']}(folded, ?) > 0",
            "since": "created_at >= ?",
            "until": "created_at < ?",
            "older_than": f"key < (SELECT key FROM towpath_runs WHERE {self._same('id')})",
        }
        self._damage_logged: set[str] = set()
        upgrade(database)

    @property
    def identity(self) -> object:
        return self._database.address

    def holder(self, thread: str) -> Holder | None:
        rows = self._database.read(
            f"SELECT owner, expires_at - {self._now}, fencing_token FROM towpath_threads "
            f"WHERE {self._same('id')} AND owner IS NOT NULL",
            (thread,),
        )
        return Holder(*rows[0]) if rows else None

    def claim(self, thread: str, owner: str, seconds: float, oust: str | None) -> Lease | None:
        statement = (
            "INSERT INTO towpath_threads AS held (id, fencing_token, owner, expires_at) "
            f"VALUES (?, ?, ?, {self._now} + ?) "
            f"ON CONFLICT ({indexed(self._database, 'id')}) DO UPDATE "
            "SET fencing_token = held.fencing_token + 1, "
            "owner = excluded.owner, expires_at = excluded.expires_at "
            f"WHERE held.owner IS NULL OR held.owner IN (?, excluded.owner) "
            f"OR held.expires_at <= {self._now}"
        )

        def take(execute: Execute) -> Lease | None:
            if not execute(statement, (thread, first_token(), owner, seconds, oust)).rowcount:
                return None
            query = f"SELECT key, fencing_token FROM towpath_threads WHERE {self._same('id')}"
            return Lease._make((thread, *execute(query, (thread,)).fetchone(), seconds))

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
        in_scope = "" if scope is None else f"AND {self._same('scope')} AND scope <> ''"
        rows = self._database.read(
            "SELECT seq, size, scope, at, link, checksum, events, "
            f"CASE WHEN length(payload) <= {_INLINE_PAYLOAD_BYTES} THEN payload END "
            f"FROM towpath_entries WHERE thread = {self._thread_key} AND seq BETWEEN ? AND ? "
            f"{in_scope} ORDER BY seq {'DESC' if backwards else 'ASC'} LIMIT ?",
            (thread, first, last, *([] if scope is None else [scope]), limit),
        )
        if not rows and (scope, first, last) == (None, 1, END_OF_THREAD):
            self._check_unused(thread)
        return list(map(Entry._make, rows))

    def scopes(self, thread: str) -> list[str]:
        where = f"thread = {self._thread_key} AND scope <> ''"
        rows = self._database.read(
            f"SELECT DISTINCT scope FROM towpath_entries WHERE {where}", (thread,)
        )
        return [scope for (scope,) in rows]

    def payload(self, thread: str, seq: int) -> bytes:
        query = f"SELECT payload FROM towpath_entries WHERE thread = {self._thread_key} AND seq = ?"
        rows = self._database.read(query, (thread, seq))
        return rows[0][0] if rows and isinstance(rows[0][0], bytes) else b""

    def runs(self, *, limit: int | None = None, **query: Unpack[RunQuery]) -> list[RunRow]:
        wanted = {name: value for name, value in query.items() if value is not None}
        name = [str(wanted["id"])] if "id" in wanted else []
        select, values = self._select_runs(wanted, limit)
        if (thread := wanted.pop("thread", None)) is None:
            return [self._run(row, name) for row in self._database.read(select, values)]
        # A run that was missed would cut a conversation short, so two indexes must agree.
        again, more = self._select_runs(wanted | {"thread_digest": name_digest(thread)}, limit)
        rows = self._database.read(
            f"SELECT * FROM ({select}) AS own UNION ALL SELECT * FROM ({again}) AS same",
            [*values, *more],
        )
        runs = [self._run(row, name) for row in dict.fromkeys(rows)]
        if len(rows) != 2 * len(runs):
            raise damaged(self.name, f"its indexes disagree on the runs of thread {thread!r}")
        return runs

    def census(self, status: RunStatus | None = None) -> list[Headcount]:
        rows = self._database.read(
            "SELECT flow, status, count(*), min(updated_at), max(updated_at) FROM towpath_runs "
            f"{'' if status is None else 'WHERE status = ?'} GROUP BY flow, status",
            () if status is None else (status.value,),
        )
        if unknown := [status for _, status, *_ in rows if status not in STATUSES]:
            raise damaged(self.name, f"a run is listed as {unknown[0]!r:.40}")
        return [Headcount(flow, RunStatus(status), *rest) for flow, status, *rest in rows]

    def remarks(self, run: str, kind: str, after: int = 0) -> list[Remark]:
        where = f"{self._same('run')} AND kind = ? AND number > ?"
        rows = self._database.read(
            f"{REMARKS.select} WHERE {where} ORDER BY number", (run, kind, after)
        )
        return [Remark._make(REMARKS.checked(row, self.name)[2:]) for row in rows]

    def last_remark(self, run: str, kind: str) -> int:
        query = f"SELECT max(number) FROM towpath_remarks WHERE {self._same('run')} AND kind = ?"
        return self._database.read(query, (run, kind))[0][0] or 0

    def _timers(self, flows: Collection[FlowId], now: float, limit: int) -> list[RunRow]:
        return self._runs_of(flows, "wake_at <= ? ORDER BY wake_at", (now,), limit)

    def _queued(self, flows: Collection[FlowId], limit: int) -> list[RunRow]:
        clauses = (
            "status = 'queued' AND NOT EXISTS (SELECT 1 FROM towpath_runs AS earlier "
            f"WHERE earlier.line IS NOT NULL AND {self._same('earlier.line', 'run.line')} "
            "AND earlier.key < run.key "
            f"AND earlier.status NOT IN {_among(ENDED)}) ORDER BY updated_at, key"
        )
        return self._runs_of(flows, clauses, (), limit)

    def _runs_of(
        self, flows: Collection[FlowId], clauses: str, parameters: Sequence[Any], limit: int
    ) -> list[RunRow]:
        # With `|| ''` no planner takes the index of flows, which has all their runs.
        is_one = "flow || '' = ? AND coalesce(version = ?, TRUE)"
        is_own = " OR ".join([is_one] * len(flows)) or "FALSE"
        query = f"{RUNS.select} AS run WHERE ({is_own}) AND {clauses} LIMIT ?"
        values, most = [*(part for flow in flows for part in flow), *parameters], limit
        while True:  # Damaged rows stay at the head for good, so look past them.
            rows = self._database.read(query, (*values, most))
            runs = [run_from(row) for row in rows if self._is_usable(RUNS, row)]
            if len(runs) >= limit or len(rows) < most:
                return runs[:limit]
            most *= 2

    def at_work(self) -> list[tuple[RunRow, Holder | None]]:
        rows = self._database.read(
            f"SELECT {', '.join(f'run.{column}' for column in RUNS.columns)}, held.owner, "
            f"held.expires_at - {self._now}, held.fencing_token FROM towpath_runs AS run "
            f"LEFT JOIN towpath_threads AS held ON {self._same('held.id', 'run.thread')} "
            f"WHERE run.status IN {_among(AT_WORK)} ORDER BY run.key",
            (),
        )
        return [
            (run_from(run), owner and Holder(owner, left, token))
            for *run, owner, left, token in rows
            if self._is_usable(RUNS, run)
        ]

    def next_timer(self, after: float) -> float | None:
        [times] = self._database.read(
            "SELECT (SELECT min(wake_at) FROM towpath_runs WHERE wake_at > ? AND wake_at < ?), "
            "(SELECT min(due_at) FROM towpath_notes WHERE due_at > ? AND due_at < ?)",
            (after, sys.float_info.max) * 2,  # In SQLite, text that damage has left is greater.
        )
        return min((at for at in times if at is not None), default=None)

    def watch(self, ring: Callable[[], object], stop: threading.Event) -> None:
        self._database.watch(ring, stop)

    def notes(
        self,
        kind: str,
        name: str | None = None,
        due: float | None = None,
        skip_damaged: bool = False,
    ) -> dict[str, bytes]:
        test = "kind = ?" if name is None else self._is_note
        values: list[object] = [kind] if name is None else [kind, name, name_digest(kind, name)]
        if due is not None:
            test, values = f"{test} AND due_at <= ?", [*values, due]
        rows = self._database.read(f"{NOTES.select} WHERE {test} ORDER BY name", values)
        kept = (row for row in rows if not skip_damaged or self._is_usable(NOTES, row))
        sought = [kind] if name is None else [kind, name]
        return {row[1]: NOTES.checked(row, self.name, sought)[3] for row in kept}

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
            # An upsert alone would not replace a row whose name or digest is damaged.
            place = (kind, name, name_digest(kind, name))
            execute(f"DELETE FROM towpath_notes WHERE {self._is_note}", place)
            if note is not None:
                execute(NOTES.upsert(), NOTES.row(kind, name, real(due_at), note))
            if due_at is not None:
                self._database.notify(execute)

        self._database.write(put)

    def forget_key(self, row: KeyRow) -> None:
        statement = f"DELETE FROM towpath_keys WHERE {self._same('key')} AND version = ?"
        self._database.write(lambda execute: execute(statement, (row.key, row.version)))

    def key(self, key: str) -> KeyRow | None:
        query = f"{KEYS.select} WHERE {self._same('key')} OR name_digest = ?"
        rows = self._database.read(query, (key, name_digest(key)))
        return next(iter([key_from(KEYS.checked(row, self.name, [key])) for row in rows]), None)

    def post(self, thread: str, id: str, message: bytes) -> None:
        statement, row = f"{MAIL.insert} ON CONFLICT DO NOTHING", MAIL.row(id, thread, message)
        self._database.write(lambda execute: execute(statement, row))

    def mail(self, thread: str) -> dict[str, bytes]:
        rows = self._database.read(f"{MAIL.select} WHERE thread = ? ORDER BY key", (thread,))
        return {row[0]: row[2] for row in rows if self._is_usable(MAIL, row)}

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
            runs = f"FROM towpath_runs WHERE {self._same('thread')}"
            run, id = (indexed(self._database, column) for column in ("run", "id"))
            execute(
                f"DELETE FROM towpath_remarks WHERE {run} IN (SELECT {id} {runs})", (lease.thread,)
            )
            execute(f"DELETE {runs}", (lease.thread,))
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
                execute(f"DELETE FROM towpath_runs WHERE {self._same('id')}", (id,))
                execute(f"DELETE FROM towpath_remarks WHERE {self._same('run')}", (id,))

        self._database.write(replace)

    def threads(self) -> Iterable[str]:
        rows = self._database.read(f"{RUNS.select} ORDER BY key", ())
        listed = [row[1] for row in rows if RUNS.is_intact(row)]
        used = self._database.read(
            "SELECT id FROM towpath_threads AS held WHERE EXISTS "
            "(SELECT 1 FROM towpath_entries WHERE thread = held.key) ORDER BY key",
            (),
        )
        intact = (id for (id,) in used if isinstance(id, str) and is_storable(id))
        return dict.fromkeys([*listed, *intact])

    def damage(self) -> Iterator[str]:
        for (complaint,) in self._database.read(self._database.words["self_check"], ()):
            if complaint != "ok":
                yield str(damaged(self.name, " ".join(complaint.split())))
        for table in (RUNS, KEYS, NOTES, MAIL, ITEMS, REMARKS):
            for row in table.all_rows(self._database):
                if not table.is_intact(row):
                    yield str(table.damage_to(row, self.name))
        if self._database.read(
            "SELECT 1 FROM towpath_entries AS entry WHERE NOT EXISTS "
            "(SELECT 1 FROM towpath_threads WHERE key = entry.thread) LIMIT 1",
            (),
        ):
            yield str(damaged(self.name, "it has events that belong to no thread"))

    def give_up_after(self, seconds: float) -> None:
        self._database.gives_up_at = time.monotonic() + seconds

    def close(self) -> None:
        self._database.close()

    def _check_unused(self, thread: str) -> None:
        """Raise if the thread only looks new, because the row that leads to its events is lost."""
        if self._database.read(
            f"SELECT 1 FROM towpath_runs WHERE {self._same('thread')} AND NOT EXISTS "
            f"(SELECT 1 FROM towpath_entries WHERE thread = {self._thread_key}) LIMIT 1",
            (thread, thread),
        ):
            raise damaged(self.name, f"thread {thread!r} has runs, and its events are missing")

    def _select_runs(self, wanted: dict[str, Any], limit: int | None) -> tuple[str, list[object]]:
        filters = {name: value for name, value in wanted.items() if name in self._run_tests}
        tests = ["may_ask = 1" if wanted.get("may_ask") else "TRUE"]
        tests += ["wake_at IS NOT NULL"] if wanted.get("by_wake_time") else []
        tests += (self._run_tests[name] for name in filters)
        order = "wake_at" if wanted.get("by_wake_time") else "key DESC"
        values = [it for name, value in filters.items() for it in _parameters(name, value)]
        return (
            f"{RUNS.select} WHERE {' AND '.join(tests)} ORDER BY {order} LIMIT ?",
            [*values, min(2**62 if limit is None else limit, 2**62)],
        )

    def _run(self, row: Sequence[Any], name: Sequence[str]) -> RunRow:
        return run_from(RUNS.checked(row, self.name, name))

    def _is_usable(self, table: Table, row: Sequence[Any]) -> bool:
        """Tell whether the row is intact, and log it once if it is not."""
        if table.is_intact(row):
            return True
        if (message := str(table.damage_to(row, self.name))) not in self._damage_logged:
            self._damage_logged.add(message)
            log.error("%s", message)
        return False


def _parameters(name: str, value: object) -> list[object]:
    if name == "id":
        return [str(value), name_digest(str(value))]
    if name == "search":
        return [folded(str(value))]
    return [str.__str__(value) if isinstance(value, str) else value]  # The text of an enum.


def _among(statuses: Collection[RunStatus]) -> str:
    return str(tuple(sorted(status.value for status in statuses)))
