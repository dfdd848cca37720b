"""Opening a journal, given a path, an address, or a connection of the user's."""

import os
from typing import TYPE_CHECKING, Any

from towpath.core.errors import JournalError
from towpath.journal.protocols import Journal

if TYPE_CHECKING:
    from towpath.journal.backends.sql.database import Database


def open_journal(location: str | os.PathLike[str] | Journal, only_reads: bool = False) -> Journal:
    """Open the journal at a path or an address. A test may pass a journal of its own making.

    With `only_reads`, a journal of an earlier format is left as it is, and a copy is opened.
    """
    from towpath.journal.addresses import is_postgres, sqlite_path
    from towpath.journal.backends.memory import MemoryJournal

    if isinstance(location, Journal):
        return location
    if not isinstance(location, str | os.PathLike):
        raise JournalError(
            f"A database is given by its path or address, not as a {type(location).__name__}."
        )
    name = os.fspath(location)
    if not is_postgres(name) and sqlite_path(name) == ":memory:":
        return MemoryJournal()
    # These are imported on use, so that a program with no journal on disk loads no driver.
    from towpath.journal.backends.sql.journal import SqlJournal
    from towpath.journal.backends.sql.upgrading import upgraded_copy_if_old

    database = database_at(name)
    return SqlJournal(upgraded_copy_if_old(database) if only_reads else database)


def database_at(name: str) -> "Database":
    """Return the SQL database at a path or an address."""
    from towpath.journal.addresses import is_postgres, sqlite_path

    if is_postgres(name):
        from towpath.journal.backends.postgres.database import PostgresDatabase

        return PostgresDatabase(name)
    from towpath.journal.backends.sqlite.database import SqliteDatabase

    return SqliteDatabase(sqlite_path(name))


def journal_behind(connection: Any) -> Journal:
    """Open the journal at a path, or in the database of a sqlite3 or aiosqlite connection."""
    from towpath.journal.backends.memory import MemoryJournal

    if isinstance(connection, str | os.PathLike):
        return open_journal(connection)
    from towpath.journal.backends.sql.journal import SqlJournal
    from towpath.journal.backends.sqlite.connections import file_behind, kept_with

    file = file_behind(connection)
    return kept_with(connection, MemoryJournal) if file is None else SqlJournal(file)


def postgres_journal(source: Any) -> Journal:
    """Open the journal that an address, or a connection or a pool of psycopg's, leads to."""
    from towpath.journal.backends.postgres.database import PostgresDatabase
    from towpath.journal.backends.sql.journal import SqlJournal

    return SqlJournal(PostgresDatabase(source))


def check_same_schema(connection: Any, identity: object) -> None:
    """Raise if a connection of psycopg's no longer leads to the journal that it led to at first."""
    if not hasattr(connection, "pgconn") or connection.closed:
        return
    from towpath.journal.backends.postgres.database import PostgresDatabase

    if PostgresDatabase(connection).address != identity:
        raise JournalError(
            "The connection's search_path has changed since this saver or store was made, and it "
            "would go on in the old schema. Set the search_path first, and then make it."
        )
