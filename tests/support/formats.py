"""The journals that each format's release wrote."""

import sqlite3
from contextlib import closing
from itertools import chain
from pathlib import Path

import psycopg

from towpath.journal.backends.postgres.database import PostgresDatabase
from towpath.journal.backends.sql.schema import MIGRATIONS

FIXTURES = Path(__file__).parents[1] / "journal" / "formats"


def copy_to_postgres(file, url):
    """Make the tables of the file's format, as its release did, and fill them from the file."""
    with closing(sqlite3.connect(file)) as source, psycopg.connect(url) as target:
        [(version,)] = source.execute("SELECT version FROM towpath_schema")
        for statement in chain.from_iterable(MIGRATIONS[:version]):
            target.execute(statement.format_map(PostgresDatabase.words))
        target.execute("DELETE FROM towpath_schema")
        for (table,) in source.execute("SELECT name FROM sqlite_master WHERE type = 'table'"):
            with target.cursor().copy(f"COPY {table} FROM STDIN") as copy:
                for row in source.execute(f"SELECT * FROM {table}"):
                    copy.write_row(row)
        for table in ("threads", "runs", "mail", "items"):
            target.execute(f"ALTER TABLE towpath_{table} ALTER key RESTART WITH 1000")
