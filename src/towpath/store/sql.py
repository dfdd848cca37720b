"""The long-term store in SQL. Its table is in the journal's schema, so they may share one."""

import os
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, Self

import ormsgpack

from towpath.core.errors import JournalError
from towpath.journal.connections import database_behind
from towpath.journal.database import Database, Execute
from towpath.journal.location import check_same_schema
from towpath.journal.sql import SqlJournal
from towpath.store.base import IndexConfig, Namespace, TTLConfig
from towpath.store.offloading import to_thread
from towpath.store.shelf import Row, Shelf

_IS_LIVE = "(expires_at IS NULL OR expires_at > ?)"
_IS_AT = "namespace = ? AND name = ?"
_PAGE = 256
_UPSERT = (
    "INSERT INTO towpath_items AS old "
    "(namespace, name, created_at, updated_at, ttl, expires_at, value, vectors) "
    "VALUES (?,?,?,?,?,?,?,?) ON CONFLICT (namespace, name) DO UPDATE SET "
    "created_at = CASE WHEN old.expires_at <= excluded.updated_at "
    "THEN excluded.created_at ELSE old.created_at END, "
    "updated_at = excluded.updated_at, ttl = excluded.ttl, expires_at = excluded.expires_at, "
    "value = excluded.value, vectors = excluded.vectors"
)


class _SqlStore(Shelf):
    """A search lists the items that were put last first. An expired item is never given."""

    supports_ttl = True
    _database_behind: Callable[[Any], Database]

    def __init__(
        self, conn: Any, *, index: IndexConfig | None = None, ttl: TTLConfig | None = None
    ) -> None:
        self._database = self._database_behind(conn)
        super().__init__(index, is_durable=self._database.name != ":memory:")
        self.conn = conn
        self.ttl_config = ttl
        self._stop_sweeping = threading.Event()
        SqlJournal(self._database)  # It brings the schema up to date.

    def _row(self, namespace: Namespace, key: str) -> Row | None:
        rows = self._select(_IS_AT, (_packed(namespace), _bytes(key)), False, 1)
        return rows[0] if rows else None

    def _rows(self, prefix: Namespace, with_vectors: bool) -> Iterator[Row]:
        start = _packed(prefix)
        where, bounds, size = "namespace >= ? AND namespace < ?", (start, start + b"\xff"), _PAGE
        seen: set[tuple[Namespace, str]] = set()
        while True:  # Each page is larger than the last, so a search that wants few reads few.
            rows = self._select(where, bounds, with_vectors, 2**62 if with_vectors else size)
            yield from (row for row in rows if row[:2] not in seen)
            if with_vectors or len(rows) < size:
                return
            seen, size = {(row.namespace, row.key) for row in rows}, size * 8

    def _namespaces(self) -> Iterable[Namespace]:
        query = f"SELECT DISTINCT namespace FROM towpath_items WHERE {_IS_LIVE}"
        return [_unpacked(packed) for (packed,) in self._database.read(query, (time.time(),))]

    def _write(self, rows: Mapping[tuple[Namespace, str], Row | None]) -> None:
        def write(execute: Execute) -> None:
            for (namespace, key), row in rows.items():
                place = (_packed(namespace), _bytes(key))
                if row is None:
                    execute(f"DELETE FROM towpath_items WHERE {_IS_AT}", place)
                    continue
                end = None if row.ttl is None else row.updated_at + row.ttl * 60
                times = (row.created_at, row.updated_at, row.ttl, end)
                execute(_UPSERT, (*place, *times, row.value, ormsgpack.packb(row.vectors)))

        self._database.write(write)

    def _renew(self, rows: Sequence[Row]) -> None:
        statement = f"UPDATE towpath_items SET expires_at = ? + ttl * 60 WHERE {_IS_AT}"
        places = [(_packed(it.namespace), _bytes(it.key)) for it in rows if it.ttl is not None]
        if places:
            now = time.time()
            self._database.write(lambda execute: [execute(statement, (now, *it)) for it in places])

    def _select(
        self, where: str, parameters: Sequence[Any], with_vectors: bool, limit: int
    ) -> list[Row]:
        rows = self._database.read(
            f"SELECT namespace, name, value, {'vectors' if with_vectors else 'NULL'}, created_at, "
            f"updated_at, ttl FROM towpath_items WHERE {where} AND {_IS_LIVE} "
            "ORDER BY updated_at DESC, key LIMIT ?",
            (*parameters, time.time(), limit),
        )
        return [
            Row(
                _unpacked(at),
                _text(key),
                value,
                ormsgpack.unpackb(vectors) if vectors else [],
                *rest,
            )
            for at, key, value, vectors, *rest in rows
        ]

    def _sweep(self) -> int:
        statement = "DELETE FROM towpath_items WHERE expires_at <= ?"
        return int(
            self._database.write(lambda execute: execute(statement, (time.time(),)).rowcount)
        )

    def _start_sweeping(self, minutes: float | None) -> None:
        seconds = 60 * (minutes or (self.ttl_config or {}).get("sweep_interval_minutes") or 5)
        self._stop_sweeping.set()
        stop = self._stop_sweeping = threading.Event()

        def sweep() -> None:
            while not stop.wait(seconds):
                with suppress(JournalError):  # What has expired is hidden, swept or not.
                    self._sweep()

        threading.Thread(target=sweep, name="towpath-sweeper", daemon=True).start()

    def _close(self) -> None:
        self._stop_sweeping.set()
        self._database.close()


class _SyncSqlStore(_SqlStore):
    """A connection only says which database: the store opens its own."""

    @classmethod
    @contextmanager
    def from_conn_string(
        cls,
        conn_string: str | os.PathLike[str],
        *,
        pipeline: bool = False,
        pool_config: Any = None,
        **options: Any,
    ) -> Iterator[Self]:
        store = cls(conn_string, **options)
        try:
            yield store
        finally:
            store._close()

    def setup(self) -> None:
        """There is nothing left to do: a store makes its table when it is created."""
        check_same_schema(self.conn, self._database.address)

    def sweep_ttl(self) -> int:
        """Free the space of the items that have expired, and give their number."""
        return self._sweep()

    def start_ttl_sweeper(self, sweep_interval_minutes: float | None = None) -> None:
        self._start_sweeping(sweep_interval_minutes)

    def stop_ttl_sweeper(self, timeout: float | None = None) -> bool:
        self._stop_sweeping.set()
        return True


class _AsyncSqlStore(_SqlStore):
    """With LangGraph's async constructors. Either kind serves sync and async calls."""

    @classmethod
    @asynccontextmanager
    async def from_conn_string(
        cls,
        conn_string: str | os.PathLike[str],
        *,
        pipeline: bool = False,
        pool_config: Any = None,
        **options: Any,
    ) -> AsyncIterator[Self]:
        store = await to_thread(cls, conn_string, **options)
        try:
            yield store
        finally:
            store._close()

    async def setup(self) -> None:
        """There is nothing left to do."""
        await to_thread(check_same_schema, self.conn, self._database.address)

    async def sweep_ttl(self) -> int:
        return await to_thread(self._sweep)

    async def start_ttl_sweeper(self, sweep_interval_minutes: float | None = None) -> None:
        self._start_sweeping(sweep_interval_minutes)

    async def stop_ttl_sweeper(self, timeout: float | None = None) -> bool:
        self._stop_sweeping.set()
        return True


def _postgres(source: Any) -> Database:
    from towpath.journal.postgres import PostgresDatabase

    return PostgresDatabase(source)


class SqliteStore(_SyncSqlStore):
    _database_behind = staticmethod(database_behind)


class AsyncSqliteStore(_AsyncSqlStore):
    _database_behind = staticmethod(database_behind)


class PostgresStore(_SyncSqlStore):
    _database_behind = staticmethod(_postgres)


class AsyncPostgresStore(_AsyncSqlStore):
    _database_behind = staticmethod(_postgres)


def _packed(namespace: Namespace) -> bytes:
    """No label holds a dot, so a prefix of these bytes is a prefix of whole labels."""
    return _bytes("".join(f"{label}." for label in namespace))


def _unpacked(packed: bytes) -> Namespace:
    return tuple(_text(packed).split(".")[:-1])


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _text(data: bytes) -> str:
    return data.decode(errors="surrogatepass")
