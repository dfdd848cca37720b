"""From what a user calls a database to a journal."""

import os
from typing import Any

from towpath.core.errors import JournalError
from towpath.journal.addresses import is_address, is_postgres
from towpath.journal.base import Journal
from towpath.journal.memory import MemoryJournal


def open_journal(location: str | os.PathLike[str] | Journal) -> Journal:
    """Open the journal at a path or an address. A test may pass a journal of its own making."""
    if isinstance(location, Journal):
        return location
    if not isinstance(location, str | os.PathLike):
        raise JournalError(
            f"A database is given by its path or address, not as a {type(location).__name__}."
        )
    name = os.fspath(location)
    if name == ":memory:":
        return MemoryJournal()
    if is_postgres(name):
        return postgres_journal(name)
    if is_address(name) or not name:
        # The rest of an address may hold a password.
        given = (
            f"a {name.partition(':')[0][:40]}: address that Towpath cannot use" if name else "empty"
        )
        raise JournalError(
            f"The database is {given}. Give a SQLite file's path, a postgresql:// address, or "
            '":memory:".'
        )
    # Imported on use, so that a program with no journal on disk does not load sqlite3.
    from towpath.journal.sql import SqlJournal
    from towpath.journal.sqlite import SqliteDatabase

    return SqlJournal(SqliteDatabase(name))


def journal_behind(connection: Any) -> Journal:
    """For a path, or a connection of sqlite3 or aiosqlite."""
    if isinstance(connection, str | os.PathLike):
        return open_journal(connection)
    from towpath.journal.connections import file_behind, kept_with
    from towpath.journal.sql import SqlJournal

    file = file_behind(connection)
    return kept_with(connection, MemoryJournal) if file is None else SqlJournal(file)


def postgres_journal(source: Any) -> Journal:
    from towpath.journal.postgres import PostgresDatabase
    from towpath.journal.sql import SqlJournal

    return SqlJournal(PostgresDatabase(source))
