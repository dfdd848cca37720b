"""The logic that all of Towpath's stores share: batches, filters, semantic search and paging.

A subclass only has to keep rows, which `memory.py` does in a dict and `sql.py` in a table.
"""

import math
import time
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from towpath.common import shortcuts
from towpath.core.errors import TowpathError
from towpath.core.policies.limits import DEFAULT_LIMITS
from towpath.core.values import shallow_copy
from towpath.journal.codec.decoding import decode_leniently
from towpath.journal.codec.encoding import Codec
from towpath.store.base import (
    BaseStore,
    GetOp,
    IndexConfig,
    Item,
    ListNamespacesOp,
    Namespace,
    Op,
    PutOp,
    SearchItem,
    SearchOp,
    checked_labels,
)
from towpath.store.cursors import Cursors
from towpath.store.embedding import Embedder, Vector, similarity
from towpath.store.filters import fits, passes
from towpath.store.offloading import to_thread
from towpath.system.scheduler import moment

T = TypeVar("T")


class Row(NamedTuple):
    """An item as a store keeps it, with its value encoded and its texts embedded."""

    namespace: Namespace
    key: str
    value: Any  # It is what `RowStore._pack` returns.
    vectors: list[Vector]
    created_at: float
    updated_at: float
    ttl: float | None  # It is in minutes.


class _Match(NamedTuple):
    """A row that a search has found, and how near it is to the query if there is one."""

    score: float | None
    row: Row


class RowStore(BaseStore):
    """The base of the stores that keep rows.

    In a batch, the reads see what was there before it, and the writes go in together.
    """

    def __init__(self, index: IndexConfig | None, is_durable: bool) -> None:
        self.index_config = index
        self._embedder = None if index is None else Embedder(index)
        self._codec = Codec(DEFAULT_LIMITS, portable=is_durable)
        self._is_durable = is_durable
        self._cursors = Cursors()

    def batch(self, ops: Iterable[Op]) -> list[Any]:
        ops = list(ops)
        documents, queries = self._texts(ops)
        vectors = self._embedder.embed(documents, queries) if self._embedder else []
        return self._run(ops, documents, queries, vectors)

    async def abatch(self, ops: Iterable[Op]) -> list[Any]:
        ops, vectors = list(ops), []
        documents, queries = self._texts(ops)
        if self._embedder is not None and (documents or queries):
            vectors = await self._embedder.aembed(documents, queries)
        if self._is_durable or queries:
            return await to_thread(self._run, ops, documents, queries, vectors)
        return self._run(ops, documents, queries, vectors)

    @abstractmethod
    def _row(self, namespace: Namespace, key: str) -> Row | None:
        """Return an item's row, or None if it is absent or has expired."""

    @abstractmethod
    def _rows(self, prefix: Namespace, with_vectors: bool, offset: int = 0) -> Iterator[Row]:
        """Yield the rows under this prefix, in the order in which a search lists them."""

    @abstractmethod
    def _version(self, prefix: Namespace) -> int:
        """Return a number that changes with every write under this prefix."""

    @abstractmethod
    def _namespaces(self) -> Iterable[Namespace]:
        """Return the namespaces that hold items."""

    @abstractmethod
    def _write(self, rows: Mapping[tuple[Namespace, str], Row | None]) -> None:
        """Store the rows, or delete for None. One that replaces another keeps its `created_at`."""

    def _next_expiry(self, prefix: Namespace) -> float:
        """Return when the first of the items under this prefix will expire."""
        return math.inf

    def _renew(self, rows: Sequence[Row]) -> None:
        """Restart the time to live of each of these rows."""

    def _pack(self, value: Any, key: str) -> Any:
        """Return the form in which a row holds this value."""
        return self._codec.store(value, f"the item {key!r}").data

    def _texts(self, ops: list[Op]) -> tuple[list[str], list[str]]:
        """Return the distinct documents and the distinct queries that a batch needs embedded."""
        documents = {text: None for op in ops for text in self._texts_of(op)}
        searches = (op for op in ops if isinstance(op, SearchOp) and self._embedder is not None)
        return list(documents), list({op.query: None for op in searches if op.query})

    def _texts_of(self, op: Op) -> list[str]:
        if self._embedder is None or not isinstance(op, PutOp) or op.value is None:
            return []
        return self._embedder.texts(op.value, op.index)

    def _run(
        self, ops: list[Op], documents: list[str], queries: list[str], vectors: list[Vector]
    ) -> list[Any]:
        """Carry out a batch. `vectors` are those of the documents, and then of the queries."""
        of_document = dict(zip(documents, vectors, strict=False))
        of_query = dict(zip(queries, vectors[len(documents) :], strict=True))
        results: list[Any] = []
        writes: dict[tuple[Namespace, str], Row | None] = {}
        for op in ops:
            if isinstance(op, PutOp):
                embedded = [of_document[text] for text in self._texts_of(op)]
                writes[checked_labels(op.namespace), op.key] = self._new_row(op, embedded)
                results.append(None)
            elif isinstance(op, GetOp):
                results.append(self._get_one(op))
            elif isinstance(op, SearchOp):
                results.append(self._find(op, of_query.get(op.query or "")))
            else:
                results.append(self._list(op))
        if writes:
            self._write(writes)
        return results

    def _new_row(self, op: PutOp, vectors: list[Vector]) -> Row | None:
        if op.value is None:
            return None
        data, now = self._pack(op.value, op.key), time.time()
        return Row(tuple(op.namespace), op.key, data, vectors, now, now, op.ttl)

    def _get_one(self, op: GetOp) -> Item | None:
        row = self._row(checked_labels(op.namespace), op.key)
        if row is not None and op.refresh_ttl:
            self._renew([row])
        return None if row is None else Item(**_fields(row))

    def _find(self, op: SearchOp, query: Vector | None) -> list[SearchItem]:
        prefix, filter, search = checked_labels(op.namespace_prefix), op.filter, None
        if op.offset > 0:
            with suppress(TowpathError):  # A filter that has no stored form gets no cursor.
                search = prefix, op.query, self._codec.store(filter, "the filter").data
                filter = deepcopy(filter)  # The cursor outlasts this call.
        page = self._page(search, prefix, op, partial(self._matches, prefix, filter, query))
        if op.refresh_ttl:
            self._renew([row for _, row in page])
        return [SearchItem(**_fields(row), score=score) for score, row in page]

    def _matches(
        self, prefix: Namespace, filter: dict[str, Any] | None, query: Vector | None, offset: int
    ) -> Iterator[_Match]:
        """Yield a search's rows from this offset on, each with its score if it has one."""
        if not filter and query is None:
            return (_Match(None, row) for row in self._rows(prefix, False, offset))
        rows = self._rows(prefix, query is not None)
        if filter:
            rows = (row for row in rows if passes(_value_of(row), filter))
        scored: Iterable[_Match] = (
            # A cursor may keep all of these rows, so they go without their vectors.
            _Match(similarity(query, row.vectors), row._replace(vectors=[]))
            if query and row.vectors
            else _Match(None, row)
            for row in rows
        )
        if query is not None:
            scored = sorted(scored, key=lambda it: (it.score is None, -(it.score or 0)))
        return islice(scored, offset, None)

    def _list(self, op: ListNamespacesOp) -> list[Namespace]:
        conditions = tuple(it._replace(path=tuple(it.path)) for it in op.match_conditions or ())

        def namespaces_from(offset: int) -> Iterator[Namespace]:
            found = (it for it in self._namespaces() if all(fits(it, each) for each in conditions))
            return iter(sorted(dict.fromkeys(it[: op.max_depth] for it in found))[offset:])

        return self._page((conditions, op.max_depth), (), op, namespaces_from)

    def _page(
        self,
        search: Hashable | None,
        prefix: Namespace,
        op: SearchOp | ListNamespacesOp,
        results_from: Callable[[int], Iterator[T]],
    ) -> list[T]:
        """Return one page of results. `search` identifies their cursor, if they can have one."""
        if op.offset < 0 or op.limit < 0:
            raise ValueError(f"offset and limit are 0 or more, not {op.offset} and {op.limit}.")
        # Most searches never ask for a second page, so the first gets no cursor.
        if search is None or op.offset == 0 or not shortcuts.are_on:
            return list(islice(results_from(op.offset), op.limit))
        version, next_expiry = self._version(prefix), partial(self._next_expiry, prefix)
        return self._cursors.page(search, version, op.offset, op.limit, results_from, next_expiry)


def prefixes_of(namespaces: Iterable[Namespace]) -> set[Namespace]:
    """Return every prefix whose search finds one of these namespaces."""
    return {namespace[:size] for namespace in namespaces for size in range(len(namespace) + 1)}


def _value_of(row: Row) -> Any:
    return decode_leniently(row.value) if type(row.value) is bytes else shallow_copy(row.value)


def _fields(row: Row) -> dict[str, Any]:
    return {
        "namespace": row.namespace,
        "key": row.key,
        "value": _value_of(row),
        "created_at": moment(row.created_at),
        "updated_at": moment(row.updated_at),
    }
