"""What a database needs when it is opened: this release's format, and perhaps an import.

An upgrade of the format locks the earlier release out of the journal.
"""

import logging
import time
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

from towpath.core.errors import JournalError
from towpath.journal import presence
from towpath.journal.backends.sql.database import Database, Execute
from towpath.journal.backends.sql.schema import MIGRATIONS, migrate
from towpath.journal.backends.sql.tables import Read, damaged
from towpath.journal.leases import describe_owner, is_gone, is_local
from towpath.system.diagnostics import warn

log = logging.getLogger("towpath.worker")

IMPORTED_THREADS, IMPORTED_ITEMS = "imported threads", "imported items"
"""The kinds of the metadata records that `import_threads` leaves."""

# For each kind: LangGraph's table, a column that tells it from a namesake, and what it holds.
_OF_LANGGRAPH = {
    IMPORTED_THREADS: ("checkpoints", "checkpoint_ns", "threads"),
    IMPORTED_ITEMS: ("store", "prefix", "store items"),
}

_LONGEST_WAIT_SECONDS = 60.0
_POLL_SECONDS = 0.2


class _Heartbeat(NamedTuple):
    """A sign that a process is using the journal: a lease, or a worker's heartbeat."""

    owner: str
    expires_at: float
    seconds_left: float


def upgrade(database: Database) -> None:
    """Make the journal's tables, or upgrade them unless an earlier release is using them."""
    if _format(database, database.read) == len(MIGRATIONS):
        return
    _wait_for_silent_owners(database)
    if 0 < (version := database.write(partial(_upgrade, database))) < len(MIGRATIONS):
        log.warning(
            "The journal %s was upgraded from format %d to %d. Earlier releases of Towpath can no "
            "longer open it.",
            *(database.name, version, len(MIGRATIONS)),
        )


def warn_if_not_imported(database: Database, kind: str) -> None:
    """Warn if LangGraph has saved threads or items in the database, and none has been imported."""
    table, column, what = _OF_LANGGRAPH[kind]
    if (
        database.read(database.words["has_column"], (table, column))
        and not database.read("SELECT 1 FROM towpath_notes WHERE kind = ? LIMIT 1", (kind,))
        and database.read(f"SELECT 1 FROM {table} LIMIT 1", ())
    ):
        warn(
            f"The database {database.name} has {what} that LangGraph has saved, which Towpath does "
            "not see until they are imported. In a process without the alias, call "
            "towpath.langgraph.import_threads(graph, into) with the graph that LangGraph has "
            "compiled, and this database's path or address."
        )


def upgraded_copy_if_old(database: Database) -> Database:
    """Return the database or, if its format is an earlier one, a private copy that is upgraded."""
    if not 0 < (version := _format(database, database.read)) < len(MIGRATIONS):
        return database
    with closing(database):
        copy = database.private_copy(version)
    copy.write(partial(migrate, _format(copy, copy.read), copy))
    return copy


def _upgrade(database: Database, execute: Execute) -> int:
    """Return the format that the journal had, which another process may just have upgraded."""
    database.lock(execute, "schema")

    def read(query: str, parameters: Sequence[Any]) -> list[Any]:
        return list(execute(query, parameters))

    if (version := _format(database, read)) < len(MIGRATIONS):
        _refuse_if_in_use(database, read, version)
        migrate(version, database, execute)
        # PostgreSQL let other writers in until the tables were altered.
        _refuse_if_in_use(database, read, version)
    return version


def _wait_for_silent_owners(database: Database) -> None:
    """Wait until the heartbeats of other machines expire, or one of them is renewed.

    Nothing else tells whether those processes are alive, and after a deploy they seldom are.
    """
    first = None
    while (version := _format(database, database.read)) < len(MIGRATIONS):
        beats = _heartbeats(database, database.read, version)
        seen = {(it.owner, it.expires_at) for it in beats}
        first = first or seen
        if not beats or not seen <= first:
            return
        if any(is_local(it.owner) or it.seconds_left > _LONGEST_WAIT_SECONDS for it in beats):
            return
        time.sleep(_POLL_SECONDS)


def _refuse_if_in_use(database: Database, read: Read, version: int) -> None:
    processes = sorted({describe_owner(it.owner) for it in _heartbeats(database, read, version)})
    if processes:
        more = f" and {len(processes) - 3} more" if processes[3:] else ""
        raise JournalError(
            f"The journal {database.name} has format {version}, and an earlier release of Towpath "
            f"is using it: {', '.join(processes[:3])}{more}. An upgrade to format "
            f"{len(MIGRATIONS)} would lock that release out, so nothing was changed. Stop its "
            "processes, back the journal up, and try again."
        )


def _heartbeats(database: Database, read: Read, version: int) -> list[_Heartbeat]:
    """Return the heartbeats of processes that may be alive, from a journal of any format."""
    rows = []
    if version >= 1:
        rows += read(
            f"SELECT owner, expires_at, expires_at - {database.words['now']} FROM towpath_threads "
            "WHERE owner IS NOT NULL",
            (),
        )
    if version >= 2:
        records = read("SELECT name, note FROM towpath_notes WHERE kind = ?", (presence.KIND,))
        for owner, record in records:
            expires_at = presence.expiry_of(record)
            rows.append((owner, expires_at, expires_at - time.time()))
    beats = (_Heartbeat(str(owner), *times) for owner, *times in rows)
    return [it for it in beats if it.seconds_left > 0 and not is_gone(it.owner)]


def _format(database: Database, read: Read) -> int:
    """Return the journal's format, which is 0 if it has no tables yet."""
    if not read(database.words["has_table"], ("towpath_schema",)):
        return 0
    [(version,), *_] = read("SELECT version FROM towpath_schema", ()) or [(None,)]
    if not isinstance(version, int) or version < 1:
        raise damaged(database.name, f"its format is given as {version!r:.40}")
    if version > len(MIGRATIONS):
        raise JournalError(
            f"The journal {database.name} has format {version}, and this Towpath knows formats up "
            f"to {len(MIGRATIONS)}. Upgrade Towpath to open it. Nothing in it was changed."
        )
    return version
