"""The long-term store's public interface, which is LangGraph's.

Every method of `BaseStore` comes down to a `batch` of operations, so that is all a store
implements.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, NamedTuple, TypedDict

from towpath.core.errors import TowpathError

Namespace = tuple[str, ...]
Fields = Literal[False] | list[str] | None


class NotProvided:
    """The type of the default of `ttl`, for which None is a value that means "never"."""

    def __bool__(self) -> bool:
        return False

    def __repr__(self) -> str:
        return "NOT_GIVEN"


NOT_PROVIDED: Any = NotProvided()


class InvalidNamespaceError(TowpathError, ValueError):
    """A namespace is empty, or has a label that is not allowed."""


@dataclass(repr=False, unsafe_hash=True)
class Item:
    """A stored value, with its namespace, its key and the times when it was put."""

    namespace: Namespace
    key: str
    value: dict[str, Any] = field(hash=False)
    created_at: datetime = field(hash=False)
    updated_at: datetime = field(hash=False)

    def __post_init__(self) -> None:
        """Accept the fields also in the forms that `dict` gives."""
        self.namespace = tuple(self.namespace)
        for name in ("created_at", "updated_at"):
            if isinstance(time := getattr(self, name), str):
                setattr(self, name, datetime.fromisoformat(time))

    def dict(self) -> dict[str, Any]:
        times = {name: getattr(self, name).isoformat() for name in ("created_at", "updated_at")}
        return vars(self) | {"namespace": list(self.namespace), **times}

    def __repr__(self) -> str:
        return f"Item({', '.join(f'{name}={value!r}' for name, value in self.dict().items())})"


@dataclass(repr=False, eq=False)
class SearchItem(Item):
    """An item that a search has found. It has a `score` if the search had a query."""

    score: float | None = None


class GetOp(NamedTuple):
    """An operation that reads one item."""

    namespace: Namespace
    key: str
    refresh_ttl: bool = True


class PutOp(NamedTuple):
    """An operation that writes an item, or deletes it if `value` is None."""

    namespace: Namespace
    key: str
    value: dict[str, Any] | None
    index: Fields = None  # type: ignore[assignment]
    ttl: float | None = None


class SearchOp(NamedTuple):
    """An operation that finds the items under a prefix."""

    namespace_prefix: Namespace
    filter: dict[str, Any] | None = None
    limit: int = 10
    offset: int = 0
    query: str | None = None
    refresh_ttl: bool = True


class MatchCondition(NamedTuple):
    """A pattern that the beginning or the end of a namespace must match."""

    match_type: Literal["prefix", "suffix"]
    path: Namespace  # "*" stands for any label.


class ListNamespacesOp(NamedTuple):
    """An operation that lists the namespaces which hold items."""

    match_conditions: tuple[MatchCondition, ...] | None = None
    max_depth: int | None = None
    limit: int = 100
    offset: int = 0


Op = GetOp | PutOp | SearchOp | ListNamespacesOp
Result = Item | list[Item] | list[SearchItem] | list[Namespace] | None


class IndexConfig(TypedDict, total=False):
    """How to embed items for semantic search, and which of their fields."""

    dims: int
    embed: Any
    fields: list[str] | None


class TTLConfig(TypedDict, total=False):
    """When items expire, and how often they are swept. Times are in minutes."""

    default_ttl: float | None
    refresh_on_read: bool
    sweep_interval_minutes: int | None


class BaseStore(ABC):
    """A store of dicts by namespace and key, which all threads share.

    A subclass defines `batch` and `abatch`.
    """

    supports_ttl = False
    ttl_config: TTLConfig | None = None

    @abstractmethod
    def batch(self, ops: Iterable[Op]) -> list[Any]:
        """Carry out the operations, and return a result for each."""

    @abstractmethod
    async def abatch(self, ops: Iterable[Op]) -> list[Any]:
        """Do as `batch` does, without blocking the event loop."""

    def get(
        self, namespace: Namespace, key: str, *, refresh_ttl: bool | None = None
    ) -> Item | None:
        """Return the item, or None if there is none or it has expired."""
        found: Item | None = self.batch([self._get(namespace, key, refresh_ttl)])[0]
        return found

    def put(
        self,
        namespace: Namespace,
        key: str,
        value: dict[str, Any],
        index: Fields = None,
        *,
        ttl: float | None = NOT_PROVIDED,
    ) -> None:
        """Store an item. `index` lists the fields to embed, or is False. `ttl` is in minutes."""
        self.batch([self._put(namespace, key, value, index, ttl)])

    def delete(self, namespace: Namespace, key: str) -> None:
        """Remove the item, if there is one."""
        self.batch([self._put(namespace, key, None, None, None)])

    def search(
        self,
        namespace_prefix: Namespace,
        /,
        *,
        query: str | None = None,
        filter: dict[str, Any] | None = None,
        limit: int = 10,
        offset: int = 0,
        refresh_ttl: bool | None = None,
    ) -> list[SearchItem]:
        """Return the items that pass the filter. With a query, the nearest come first."""
        search = self._search(namespace_prefix, query, filter, limit, offset, refresh_ttl)
        return list(self.batch([search])[0])

    def list_namespaces(
        self,
        *,
        prefix: Namespace | None = None,
        suffix: Namespace | None = None,
        max_depth: int | None = None,
        limit: int = 100,
        offset: int = 0,
    ) -> list[Namespace]:
        """Return the namespaces that hold items. A "*" in a prefix or a suffix is any label."""
        return list(self.batch([_listing(prefix, suffix, max_depth, limit, offset)])[0])

    async def aget(
        self, namespace: Namespace, key: str, *, refresh_ttl: bool | None = None
    ) -> Item | None:
        found: Item | None = (await self.abatch([self._get(namespace, key, refresh_ttl)]))[0]
        return found

    async def aput(
        self,
        namespace: Namespace,
        key: str,
        value: dict[str, Any],
        index: Fields = None,
        *,
        ttl: float | None = NOT_PROVIDED,
    ) -> None:
        await self.abatch([self._put(namespace, key, value, index, ttl)])

    async def adelete(self, namespace: Namespace, key: str) -> None:
        await self.abatch([self._put(namespace, key, None, None, None)])

    async def asearch(self, namespace_prefix: Namespace, /, **options: Any) -> list[SearchItem]:
        return list((await self.abatch([self._search(namespace_prefix, **options)]))[0])

    async def alist_namespaces(self, **options: Any) -> list[Namespace]:
        return list((await self.abatch([_listing(**options)]))[0])

    def _get(self, namespace: Namespace, key: str, refresh_ttl: bool | None) -> GetOp:
        return GetOp(checked_labels(namespace), str(key), self._refreshes(refresh_ttl))

    def _put(self, namespace: Namespace, key: str, value: Any, index: Fields, ttl: Any) -> PutOp:
        if not namespace and value is not None:
            raise InvalidNamespaceError("Namespace cannot be empty.")
        if ttl is NOT_PROVIDED:
            ttl = (self.ttl_config or {}).get("default_ttl")
        elif ttl is not None and not self.supports_ttl:
            raise NotImplementedError(
                f"TTL is not supported by {type(self).__name__}. Use no ttl, or SqliteStore "
                "from towpath.langgraph.store.sqlite."
            )
        return PutOp(checked_labels(namespace), str(key), value, index, ttl)

    def _search(
        self,
        prefix: Namespace,
        query: str | None = None,
        filter: dict[str, Any] | None = None,
        limit: int = 10,
        offset: int = 0,
        refresh_ttl: bool | None = None,
    ) -> SearchOp:
        refreshes = self._refreshes(refresh_ttl)
        return SearchOp(checked_labels(prefix), filter, limit, offset, query, refreshes)

    def _refreshes(self, asked: bool | None) -> bool:
        return (self.ttl_config or {}).get("refresh_on_read", True) if asked is None else asked


def checked_labels(namespace: Namespace) -> Namespace:
    """Return the namespace as a tuple, or raise `InvalidNamespaceError`."""
    if isinstance(namespace, str):
        raise InvalidNamespaceError(f"A namespace is a tuple of labels, as in ({namespace!r},).")
    for label in namespace:
        if not isinstance(label, str):
            why = f"Namespace labels must be strings, but got {type(label).__name__}."
        elif "." in label:
            why = "Namespace labels cannot contain periods ('.')."
        elif not label:
            raise InvalidNamespaceError(
                f"Namespace labels cannot be empty strings. Got {namespace}."
            )
        else:
            continue
        raise InvalidNamespaceError(
            f"Invalid namespace label '{label}' found in {namespace}. {why}"
        )
    if namespace and namespace[0] == "langgraph":
        raise InvalidNamespaceError(
            f'Root label for namespace cannot be "langgraph". Got: {namespace}'
        )
    return tuple(namespace)


def _listing(
    prefix: Namespace | None = None,
    suffix: Namespace | None = None,
    max_depth: int | None = None,
    limit: int = 100,
    offset: int = 0,
) -> ListNamespacesOp:
    conditions = [MatchCondition("prefix", prefix)] if prefix else []
    conditions += [MatchCondition("suffix", suffix)] if suffix else []
    return ListNamespacesOp(tuple(conditions), max_depth, limit, offset)
