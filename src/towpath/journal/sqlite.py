"""SQLite as a `Database`: WAL, fully synced, and shared by many processes."""

import math
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from towpath.core.errors import JournalError
from towpath.journal.database import Execute, RowError

T = TypeVar("T")

_LOCK_WAIT_SECONDS = 60.0
_USER_WAIT_SECONDS = 5.0
_WATCH_SECONDS = 0.04
_SETTINGS = (
    "PRAGMA journal_mode = WAL",
    "PRAGMA synchronous = FULL",
    # A short log is written over in place, which syncs faster than a file that grows.
    "PRAGMA wal_autocheckpoint = 100",
    "PRAGMA journal_size_limit = 1048576",
)
_FIXES = {
    sqlite3.SQLITE_FULL: "Free some space, and then resume.",
    sqlite3.SQLITE_IOERR: "Check that the disk is healthy and has space, and then resume.",
    sqlite3.SQLITE_BUSY: "Another process, perhaps a frozen one, holds its write lock.",
    sqlite3.SQLITE_NOTADB: "Give the path of a Towpath journal, or of a new file.",
    sqlite3.SQLITE_CANTOPEN: "Check that the path names a file, in a folder that may be written.",
    sqlite3.SQLITE_READONLY: "Check the permissions of the file and of its folder.",
    sqlite3.SQLITE_CORRUPT: "The file is damaged: restore it from a backup.",
}
_ABOUT_A_ROW = (sqlite3.SQLITE_CONSTRAINT, sqlite3.SQLITE_TOOBIG)
_COMMIT_FIRST = "The connection that you gave has a write that is not committed. Call its commit()."


class SqliteDatabase:
    writers = 1
    gives_up_at = math.inf
    words: ClassVar[Mapping[str, str]] = {
        "serial": "INTEGER PRIMARY KEY",
        "bytes": "BLOB",
        "now": "((julianday('now') - 2440587.5) * 86400.0)",
        "for_update": "",
        "has_table": "SELECT 1 FROM sqlite_master WHERE name = ?",
    }

    def __init__(
        self, path: str | os.PathLike[str], is_held_by_user: Callable[[], bool] = lambda: False
    ) -> None:
        self._is_held_by_user = is_held_by_user
        self.name = self.address = os.fspath(path)
        if self.name == ":memory:":  # It exists only in its one connection, which must stay open.
            self._reader = self._writer = _Connection(self.name, ())
            _connections.discard(self._writer)
            return
        file = Path(path).expanduser().absolute()
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
        except (OSError, ValueError) as error:
            raise JournalError(
                f"Cannot make the folder of the journal {self.name}: {error}"
            ) from None
        self.address = os.path.realpath(file)
        # Two connections, so that a read never waits for a sync to the disk.
        self._reader = _Connection(file, ())
        self._writer = _Connection(file, _SETTINGS)

    def read(self, query: str, parameters: Sequence[Any]) -> list[Any]:
        return self._use(self._reader, "read", lambda db: db.execute(query, parameters).fetchall())

    def write(self, transaction: Callable[[Execute], T]) -> T:
        def run(db: sqlite3.Connection) -> T:
            with db:  # Commits, or rolls back.
                db.execute("BEGIN IMMEDIATE")
                return transaction(db.execute)

        return self._use(self._writer, "write to", run)

    def lock(self, execute: Execute, name: str) -> None:
        """A transaction that writes is alone anyway."""

    def notify(self, execute: Execute) -> None:
        """`watch` sees every commit."""

    def watch(self, ring: Callable[[], object], stop: threading.Event) -> None:
        seen = None
        while not stop.wait(_WATCH_SECONDS):
            with suppress(JournalError):
                if (version := self.read("PRAGMA data_version", ())) != seen:
                    seen = version
                    ring()

    def close(self) -> None:
        self._reader.close()
        self._writer.close()

    def _use(
        self, connection: "_Connection", verb: str, work: Callable[[sqlite3.Connection], T]
    ) -> T:
        # SQLite's own wait is kept short, because Ctrl-C cannot break into it.
        began = time.monotonic()
        while True:
            try:
                with connection.lock:
                    return work(connection.db or connection.open())
            except sqlite3.Error as error:
                code = getattr(error, "sqlite_errorcode", 0) & 0xFF
                fix, patience = _FIXES.get(code, ""), _LOCK_WAIT_SECONDS
                if code == sqlite3.SQLITE_BUSY and self._is_held_by_user():
                    fix, patience = _COMMIT_FIRST, _USER_WAIT_SECONDS
                if code != sqlite3.SQLITE_BUSY or time.monotonic() - began > patience:
                    message = f"Cannot {verb} the journal {self.name}: {error}."
                    kind = RowError if code in _ABOUT_A_ROW else JournalError
                    raise kind(f"{message} {fix}".rstrip()) from error
                time.sleep(0.001)
            except (OverflowError, UnicodeEncodeError) as error:  # Python cannot bind the value.
                raise RowError(f"Cannot {verb} the journal {self.name}: {error}.") from error


class _Connection:
    """Opened on first use, and again after `close` or a fork."""

    def __init__(self, file: Path | str, settings: Sequence[str]) -> None:
        self._file = file
        self._settings = settings
        self.db: sqlite3.Connection | None = None
        self.lock = threading.Lock()
        _connections.add(self)

    def open(self) -> sqlite3.Connection:
        db = sqlite3.connect(self._file, timeout=0.1, isolation_level=None, check_same_thread=False)
        try:
            for setting in self._settings:
                db.execute(setting)
        except BaseException:
            db.close()
            raise
        self.db = db
        return db

    def close(self) -> None:
        with self.lock:
            self.close_unlocked()

    def close_unlocked(self) -> None:
        if self.db is not None:
            self.db.close()
            self.db = None

    __del__ = close_unlocked


_connections: weakref.WeakSet[_Connection] = weakref.WeakSet()
_held_for_fork: list[_Connection] = []
_forking = threading.Lock()


def _before_fork() -> None:
    """SQLite's file locks are wrong in a child that inherits a connection, used or not."""
    _forking.acquire()
    for connection in list(_connections):
        connection.lock.acquire()
        _held_for_fork.append(connection)
        connection.close_unlocked()


def _after_fork() -> None:
    while _held_for_fork:
        _held_for_fork.pop().lock.release()
    _forking.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
