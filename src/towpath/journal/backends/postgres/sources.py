"""Where an address, or a user's connection or pool of psycopg's, says that the journal is.

Towpath opens connections of its own, since it writes from several threads and must not touch the
user's transactions. What it takes from the user's is the address, and the settings that choose the
tables: `search_path` and the role.
"""

import asyncio
import inspect
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import psycopg
from psycopg import generators, waiting
from psycopg.pq import ExecStatus, TransactionStatus
from psycopg_pool import AsyncConnectionPool, ConnectionPool

from towpath.core.errors import JournalError
from towpath.journal.backends.postgres.addresses import PARAMETERS, parameters_of
from towpath.journal.backends.postgres.connections import SILENCE_SECONDS, Silence, until_silent
from towpath.journal.backends.postgres.errors import cause_of

T = TypeVar("T")
Pool = ConnectionPool[Any] | AsyncConnectionPool[Any]

_CALLBACK_SECONDS = 20.0
_SESSION = (
    b"SELECT setting, reset_val, source, current_setting('role'), current_schema() "
    b"FROM pg_catalog.pg_settings WHERE name = 'search_path'"
)


@dataclass
class Source:
    """All that Towpath needs to open connections of its own to the user's database."""

    parameters: Callable[[], dict[str, Any]]
    """This returns libpq's parameters, anew for each connection since a password may change."""
    settings: dict[str, str] = field(default_factory=dict)
    """The server's settings that the user's session has changed."""
    schema: str | None = None
    """Where that session would make a table, if that is known."""


def source_of(given: object) -> Source:
    """Return the source for an address, a connection or a pool."""
    if isinstance(given, str | os.PathLike):
        return Source(parameters_of(os.fspath(given)).copy)
    if not isinstance(given, psycopg.BaseConnection | ConnectionPool | AsyncConnectionPool):
        raise JournalError(
            "PostgreSQL is given by its address, or by a connection or a pool of psycopg 3, and "
            f"not as a {type(given).__module__}.{type(given).__name__}."
        )
    try:
        if isinstance(given, psycopg.BaseConnection):
            secret = {"password": given.info.password} if given.info.password else {}
            return _with_session_of(given, (given.info.get_parameters() | secret).copy)
        return _on_own_thread(partial(_source_of_pool, given))
    except psycopg.Error as error:
        raise JournalError(
            f"Cannot use the {type(given).__name__} that was given: {cause_of(error)}."
        ) from None


def _source_of_pool(pool: Pool) -> Source:
    """Set up one connection as the pool would. Its own may all be in use, or not yet open."""
    with _awaiting() as result_of:
        parameters = partial(_on_own_thread, partial(_parameters_of_pool, pool))
        callbacks = [it for it in (pool._configure, pool._check) if it is not None]
        is_plain = pool.connection_class in (psycopg.Connection, psycopg.AsyncConnection)
        if is_plain and not callbacks:
            return Source(parameters)
        connection = result_of(pool.connection_class.connect(**_arguments_of(pool, result_of)))
        try:
            for callback in callbacks:
                result_of(callback(connection))
            return _with_session_of(connection, parameters)
        finally:
            result_of(connection.close())


def _parameters_of_pool(pool: Pool) -> dict[str, Any]:
    with _awaiting() as result_of:
        arguments = _arguments_of(pool, result_of)
    return {name: it for name, it in arguments.items() if name in PARAMETERS and it is not None}


def _arguments_of(pool: Pool, result_of: Callable[[Any], Any]) -> dict[str, Any]:
    given: list[Any] = [pool.conninfo, pool.kwargs]
    address, more = (result_of(it()) if callable(it) else it for it in given)
    return parameters_of(address or "") | dict(more or {})


def _with_session_of(
    connection: psycopg.BaseConnection[Any], parameters: Callable[[], dict[str, Any]]
) -> Source:
    """Return a source that has the `search_path` and the role of the connection's session."""
    # From version 18, the server tells its client of each change to the search_path.
    reported = connection.info.parameter_status("search_path")
    if (session := _ask(connection)) is None:
        if reported is None:
            raise JournalError(
                "The connection that was given is busy or in a failed transaction, so its "
                "search_path cannot be read. Give it when it is idle, or give a pool."
            )
        return Source(parameters, {"search_path": reported})
    path, default, origin, role, schema = session
    settings = {} if role == "none" else {"role": role}
    if reported not in (None, path, default):  # A pooler gave the question to another session.
        return Source(parameters, settings | {"search_path": str(reported)})
    if origin == "session":
        settings["search_path"] = path
    return Source(parameters, settings, schema if settings else None)


def _ask(connection: psycopg.BaseConnection[Any]) -> list[str] | None:
    """Read the session's settings, or return None if it cannot be asked now.

    At the level of libpq this begins no transaction, and is the same for an async connection.
    """
    pgconn = connection.pgconn
    with connection.lock if isinstance(connection, psycopg.Connection) else nullcontext():
        is_free = pgconn.transaction_status in (TransactionStatus.IDLE, TransactionStatus.INTRANS)
        if not is_free or pgconn.pipeline_status:
            return None
        pgconn.send_query(_SESSION)
        answer = until_silent(generators.execute(pgconn), lambda s, _: s > SILENCE_SECONDS)
        try:
            [result] = waiting.wait(answer, pgconn.socket, interval=0.1)
        except Silence:
            pgconn.finish()  # It could never be used again, with this question open.
            raise
    encoding = connection.info.encoding
    if result.status != ExecStatus.TUPLES_OK:
        raise psycopg.errors.error_from_result(result, encoding)
    return [(result.get_value(0, n) or b"").decode(encoding) for n in range(result.nfields)]


@contextmanager
def _awaiting() -> Iterator[Callable[[Any], Any]]:
    """Yield a function that awaits what is awaitable, on a loop that is made when it is needed."""
    runner = asyncio.Runner(loop_factory=asyncio.SelectorEventLoop)  # psycopg needs that kind.

    async def wait_for(value: Any) -> Any:
        return await value

    try:
        yield lambda value: runner.run(wait_for(value)) if inspect.isawaitable(value) else value
    finally:
        runner.close()


def _on_own_thread(job: Callable[[], T]) -> T:
    """Run a pool's callbacks away from the caller's event loop, and with a deadline."""
    outcome = Future[T]()

    def run() -> None:
        try:
            outcome.set_result(job())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=copy_context().run, args=[run], daemon=True)
    thread.start()
    thread.join(_CALLBACK_SECONDS)
    if not outcome.done():
        raise JournalError(
            f"The pool that was given has not connected within {_CALLBACK_SECONDS:g} s. Check the "
            "server, and the pool's conninfo, kwargs and configure."
        )
    return outcome.result()
