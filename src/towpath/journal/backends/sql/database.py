"""What differs between SQL databases."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, ClassVar, Protocol, TypeVar

from towpath.core.errors import JournalError

T = TypeVar("T")
Execute = Callable[[str, Sequence[Any]], Any]
"""Runs one statement, with `?` for each parameter, and gives a cursor."""

_ROWS_A_STATEMENT = 2000
_BYTES_A_STATEMENT = 4_000_000


class RowError(JournalError):
    """The database is well, and refuses something in the transaction, as it would every time."""


class Database(Protocol):
    name: str
    address: str
    """The same however the name is spelt, as far as that can be told."""
    gives_up_at: float
    """By `time.monotonic`. After it, a broken connection is not waited out."""
    writers: int
    """How many transactions may usefully write at once."""
    words: ClassVar[Mapping[str, str]]
    """`serial` and `bytes` for the schema, `now` in Unix seconds, and `for_update` as a clause.

    `indexed` and `beginning` wrap a name as the indexes do: text as a whole, and bytes in their
    order. `row_id` is the column that says where a row is, and `as_row_id` casts a value to its
    type. `position` is the function that finds one text in another, and `dialect` is the database's
    own name. `has_table` and `self_check` are statements, and the second gives "ok" or complaints.
    """

    def read(self, query: str, parameters: Sequence[Any]) -> list[Any]: ...

    def write(self, transaction: Callable[[Execute], T]) -> T:
        """Run the function in one transaction, and commit it durably.

        If the connection breaks, the function is run again, though the commit may have held.
        """

    def lock(self, execute: Execute, name: str) -> None:
        """Keep other transactions that lock this name waiting until the commit."""

    def notify(self, execute: Execute) -> None:
        """Have `watch` ring, in every process, after the commit."""

    def watch(self, on_change: Callable[[], object], stop: threading.Event) -> None: ...

    def private_copy(self, version: int) -> "Database":
        """Copy a journal of this format as it is now. The copy is gone once it is closed."""

    def close(self) -> None: ...


def insert_values(
    execute: Execute, table: str, rows: Sequence[Sequence[Any]], clause: str = ""
) -> None:
    # Not a statement a row: beside a busy task each waits for the GIL, with the write lock held.
    for some in _batches(rows):
        places = ",".join([f"({','.join('?' * len(some[0]))})"] * len(some))
        execute(f"INSERT INTO {table} VALUES {places} {clause}", [*chain.from_iterable(some)])


def size_of(values: Iterable[Any]) -> int:
    """Return about how many bytes these parameters take in a statement."""
    return sum([len(value) for value in values if isinstance(value, (bytes, str))])


def _batches(rows: Sequence[Sequence[Any]]) -> Iterator[Sequence[Sequence[Any]]]:
    """Cut the rows by number and by size, since a database limits a statement in both."""
    start = size = 0
    for end, more in enumerate(map(size_of, rows)):
        if end > start and (end - start == _ROWS_A_STATEMENT or size + more > _BYTES_A_STATEMENT):
            yield rows[start:end]
            start, size = end, 0
        size += more
    if rows:
        yield rows[start:]
