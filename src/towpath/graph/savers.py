"""LangGraph's checkpointers. Each is a handle on a journal."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Self

from towpath.journal.base import Journal
from towpath.journal.leases import Keeper
from towpath.journal.location import open_journal

if TYPE_CHECKING:
    import sqlite3


class BaseCheckpointSaver:
    """The type of Towpath's savers. It is not for subclassing."""

    def __init__(self, journal: Journal) -> None:
        self._keeper = Keeper(journal)

    def setup(self) -> None:
        """There is nothing left to do: a saver makes its tables when it is created."""


class InMemorySaver(BaseCheckpointSaver):
    """Keeps threads for as long as it lives. Values are encoded as they would be on disk."""

    def __init__(self) -> None:
        super().__init__(open_journal(":memory:"))


class SqliteSaver(BaseCheckpointSaver):
    """Keeps threads in a SQLite file, which `Engine` and the `towpath` command can also read.

    A connection only says which file: the saver opens its own, and leaves yours as it is.
    """

    def __init__(self, conn: "sqlite3.Connection | str | os.PathLike[str]") -> None:
        if not isinstance(conn, str | os.PathLike):
            conn = conn.execute("PRAGMA database_list").fetchone()[2] or ":memory:"
        super().__init__(open_journal(conn))

    @classmethod
    @contextmanager
    def from_conn_string(cls, conn_string: str | os.PathLike[str]) -> Iterator[Self]:
        saver = cls(conn_string)
        try:
            yield saver
        finally:
            saver._keeper.journal.close()
