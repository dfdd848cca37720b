"""Finding the database behind a user's connection of sqlite3 or aiosqlite.

LangGraph's savers and stores take such a connection. Towpath writes from several threads and must
not touch the user's transactions, so it only learns the file from it, and opens its own.
"""

import os
from collections.abc import Callable
from contextlib import closing
from typing import Any, TypeVar, cast
from weakref import WeakValueDictionary

from towpath.journal.addresses import sqlite_path
from towpath.journal.backends.sqlite.database import SqliteDatabase

T = TypeVar("T")

_kept: WeakValueDictionary[tuple[int, str], Callable[[], Any]] = WeakValueDictionary()


def database_behind(connection: Any) -> SqliteDatabase:
    """Return the database that a connection, or a path, leads to."""
    if isinstance(connection, str | os.PathLike):
        return SqliteDatabase(sqlite_path(os.fspath(connection)))
    return file_behind(connection) or kept_with(connection, _database_in_memory)


def file_behind(connection: Any) -> SqliteDatabase | None:
    """Return the database in the connection's file, or None if it is one in memory."""
    file = _file_of(connection)
    return SqliteDatabase(file, lambda: _is_in_transaction(connection)) if file else None


def kept_with(connection: Any, make: Callable[[], T]) -> T:
    """Return what `make` makes, once for each connection, and keep it while that lives."""
    name = f"towpath_{make.__name__}"
    key = (id(connection), name)
    if (getter := _kept.get(key)) is None:
        made = make()
        getter = _kept[key] = lambda: made
        if _is_async(connection):
            setattr(connection, name, getter)
        else:  # It takes neither attributes nor weak references, but holds on to its functions.
            connection.create_function(name, 0, getter)
    return cast(T, getter())


def _database_in_memory() -> SqliteDatabase:
    return SqliteDatabase(":memory:")


def _file_of(connection: Any) -> str:
    if _is_async(connection):  # It answers only on its own thread.
        with closing(connection._connector()) as twin:
            return _file_of(twin)
    return str(connection.execute("PRAGMA database_list").fetchone()[2])


def _is_async(connection: Any) -> bool:
    return hasattr(connection, "_connector")


def _is_in_transaction(connection: Any) -> bool:
    try:
        return bool(connection.in_transaction)
    except Exception:  # It is closed, which each library tells with an error of its own.
        return False
