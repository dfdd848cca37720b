"""The form for `sqlite3.Row`."""

import sqlite3
from contextlib import closing
from functools import lru_cache
from typing import Any

from towpath.journal.codec.form import Form


@lru_cache(maxsize=256)
def _cursor_with(columns: tuple[str, ...]) -> sqlite3.Cursor:
    """Return a cursor that has these columns, since a row takes its names only from one."""
    quoted = (name.replace('"', '""') for name in columns)
    with closing(sqlite3.connect(":memory:")) as connection:
        return connection.execute("SELECT " + ", ".join(f'NULL AS "{it}"' for it in quoted))


def _join_row(columns: list[str], values: list[Any]) -> sqlite3.Row:
    return sqlite3.Row(_cursor_with(tuple(columns)), tuple(values))


FORMS: dict[type, Form] = {
    sqlite3.Row: Form("sqlite3.Row", lambda row: (row.keys(), list(row)), _join_row)
}
