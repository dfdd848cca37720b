"""PostgreSQL as a `Database`: a pool of connections, which it replaces when they break."""

import math
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, ClassVar, TypeVar

from towpath.core.errors import JournalError
from towpath.core.packages import needing
from towpath.journal.database import Execute, RowError

with needing("'psycopg[binary,pool]'", "PostgreSQL", "postgres"):
    import psycopg
    from psycopg import RawCursor
    from psycopg.conninfo import conninfo_to_dict
    from psycopg_pool import ConnectionPool

from towpath.journal.postgres_errors import cause_of, is_about_a_row, passes_soon

T = TypeVar("T")
Connection = psycopg.Connection[Any]

OUTAGE_SECONDS = 60.0
"""How long a read or a write keeps trying while the server is away."""

_MOST_CONNECTIONS = 8
_DEFAULTS = {
    "application_name": "towpath",
    "client_encoding": "utf8",
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "tcp_user_timeout": 20_000,
}
# An owner that freezes in mid-commit would otherwise keep its thread's row locked. That time-out
# does not run during a COPY, so none is used.
_SESSION = (
    "SET idle_in_transaction_session_timeout = '2s'; "
    "SET default_transaction_isolation = 'read committed'; "
    "SELECT set_config('synchronous_commit', 'on', false) "
    "WHERE current_setting('synchronous_commit') = 'off'"
)


class PostgresDatabase:
    writers = 4
    gives_up_at = math.inf
    words: ClassVar[Mapping[str, str]] = {
        "serial": "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
        "bytes": "BYTEA",
        "now": "extract(epoch FROM clock_timestamp())::float8",
        "for_update": "FOR UPDATE",
        "has_table": "SELECT 1 FROM pg_tables WHERE schemaname = current_schema() "
        "AND tablename = ?",
    }

    def __init__(self, source: Any) -> None:
        """`source` is an address, or a connection or a pool of psycopg's that says where to go."""
        self._settings: dict[str, Any] = _DEFAULTS | _settings_of(source)
        given = self._settings.get
        port, user = given("port"), given("user")
        self.name = (
            f"postgresql://{f'{user}@' if user else ''}{given('host', '')}"
            f"{f':{port}' if port else ''}/{given('dbname', '')}"
        )
        self.address = f"{self.name} {given('options', '')}"  # They may set the search_path.
        self._lock = threading.Lock()
        self._pool: ConnectionPool[Connection] | None = None
        self._pid = 0
        try:  # A wrong address or password is told at once, and not waited out as an outage.
            self._connect().close()
        except psycopg.Error as error:
            fix = "Check the address, and that the server is up and has that database."
            raise self._error("connect to", error, fix) from None

    def read(self, query: str, parameters: Sequence[Any]) -> list[Any]:
        return self._use("read", lambda db: db.execute(_dialect(query), parameters).fetchall())

    def write(self, transaction: Callable[[Execute], T]) -> T:
        def run(db: Connection) -> T:
            with db.transaction():
                return transaction(
                    lambda query, parameters: db.execute(_dialect(query), parameters)
                )

        return self._use("write to", run)

    def lock(self, execute: Execute, name: str) -> None:
        execute("SELECT pg_advisory_xact_lock(hashtext('towpath'), hashtext(?))", (name,))

    def notify(self, execute: Execute) -> None:
        execute("NOTIFY towpath", ())

    def watch(self, ring: Callable[[], object], stop: threading.Event) -> None:
        while not stop.is_set():
            with suppress(psycopg.Error), self._connect() as db:
                db.execute("LISTEN towpath")
                ring()  # Something may have happened while nobody listened.
                while not stop.is_set():
                    for _ in db.notifies(timeout=1):
                        ring()
            stop.wait(0.2)

    def close(self) -> None:
        with self._lock:
            pool, self._pool = self._pool, None
        if pool is not None and self._pid == os.getpid():
            pool.close()

    def _connect(self) -> Connection:
        return psycopg.connect(autocommit=True, **self._settings)

    def _use(self, verb: str, work: Callable[[Connection], T]) -> T:
        began = time.monotonic()
        while True:
            pool, is_broken = self._open_pool(), True
            try:
                with pool.connection() as db:
                    try:
                        return work(db)
                    finally:
                        is_broken = db.broken
            except (psycopg.Error, UnicodeEncodeError) as error:
                is_passing = is_broken or passes_soon(error)
                if not is_passing or time.monotonic() > min(
                    began + OUTAGE_SECONDS, self.gives_up_at
                ):
                    raise self._error(verb, error, "Once that is put right, resume.") from None
                time.sleep(min((time.monotonic() - began) / 4, 0.5))

    def _open_pool(self) -> ConnectionPool[Connection]:
        with self._lock:
            if self._pool is None or self._pid != os.getpid():  # A fork must not share sockets.
                self._pid = os.getpid()
                self._pool = ConnectionPool(
                    kwargs=self._settings | {"autocommit": True, "cursor_factory": RawCursor},
                    configure=lambda db: db.execute(_SESSION).close(),
                    min_size=1,
                    max_size=_MOST_CONNECTIONS,
                    timeout=1,
                    reconnect_timeout=1,  # Its own back-off would soon be longer than the outage.
                    name="towpath",
                    open=True,
                )
            return self._pool

    def _error(self, verb: str, error: Exception, fix: str) -> JournalError:
        cause = cause_of(error)
        if password := self._settings.get("password"):
            cause = cause.replace(f'"{password}"', '"***"')
        kind = RowError if is_about_a_row(error) else JournalError
        return kind(f"Cannot {verb} the journal {self.name}: {cause}. {fix}")


def _settings_of(source: Any) -> dict[str, Any]:
    if isinstance(source, psycopg.BaseConnection):
        secret = {"password": source.info.password} if source.info.password else {}
        return {**source.info.get_parameters(), **secret}
    address, more = (source, {}) if isinstance(source, str) else (source.conninfo, source.kwargs)
    known = {option.keyword.decode() for option in psycopg.pq.Conninfo.get_defaults()}
    settings: dict[str, Any] | None = None
    with suppress(psycopg.Error):  # Its message would quote the address, password and all.
        settings = conninfo_to_dict(address)
    # An @ or a / in a password that is not escaped leaves a part of it in another field.
    is_split = settings is not None and (
        "@" in f"{settings.get('host')}{settings.get('dbname')}"
        or bool(str(settings.get("port", "")).strip("0123456789,"))
    )
    if settings is None or is_split:
        raise JournalError(
            "The database's address is not of the form postgresql://user:password@host:port/name. "
            "In a password, write @ as %40, / as %2F and % as %25, or use $PGPASSWORD."
        )
    return settings | {name: value for name, value in (more or {}).items() if name in known}


@lru_cache(256)
def _dialect(query: str) -> bytes:
    """PostgreSQL's own placeholders, which psycopg need not parse."""
    first, *rest = query.split("?")
    return "".join([first, *(f"${number}{text}" for number, text in enumerate(rest, 1))]).encode()
