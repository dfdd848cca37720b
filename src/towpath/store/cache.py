"""The node cache, which keeps a node's results so that the same input need not run again."""

import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from towpath.common.generics import Subscriptable
from towpath.core.errors import UnreadableValueError
from towpath.core.policies.limits import DEFAULT_LIMITS

if TYPE_CHECKING:
    from towpath.journal.codec.encoding import Codec

Namespace = tuple[str, ...]
FullKey = tuple[Namespace, str]
Entries = Mapping[FullKey, tuple[Any, float | None]]


@cache
def _codec(portable: bool) -> "Codec":
    from towpath.journal.codec.encoding import Codec  # A graph with no cache never needs it.

    return Codec(DEFAULT_LIMITS, portable=portable)


def encode(value: Any, what: str, portable: bool = False) -> bytes:
    """Return the bytes of a value, which with `portable` are meant for other processes too.

    `what` names the value in an error.
    """
    return _codec(portable).store(value, what).data


class SerializerProtocol(Protocol):
    """Turns a value into the name of a format and bytes, and back."""

    def dumps_typed(self, value: Any, /) -> tuple[str, bytes]: ...
    def loads_typed(self, typed: tuple[str, bytes], /) -> Any: ...


class JsonPlusSerializer:
    """The journal's codec, under the name of LangGraph's default serializer.

    The options have no effect: nothing is pickled, and stored data never chooses what is imported.
    """

    _is_portable = False

    def __init__(
        self,
        *,
        pickle_fallback: bool = False,
        allowed_json_modules: object = None,
        allowed_msgpack_modules: object = None,
    ) -> None:
        self.pickle_fallback = pickle_fallback

    def dumps_typed(self, value: Any) -> tuple[str, bytes]:
        return "towpath", encode(value, "a value for the cache", self._is_portable)

    def loads_typed(self, typed: tuple[str, bytes]) -> Any:
        from towpath.journal.codec.decoding import decode_exactly

        format, data = typed
        if format != "towpath":
            raise UnreadableValueError(
                f"Towpath does not read values in the format {format!r}. Read them with LangGraph."
            )
        return decode_exactly(data)


class BaseCache(Subscriptable, ABC):
    """The interface of a node cache. A subclass may use `serde` to turn values into bytes."""

    serde: Any = JsonPlusSerializer()

    def __init__(self, *, serde: Any = None) -> None:
        self.serde = serde or self.serde

    @abstractmethod
    def get(self, keys: Sequence[FullKey]) -> dict[FullKey, Any]:
        """Return the values of those keys that have one."""

    @abstractmethod
    def set(self, pairs: Entries) -> None:
        """Store the values, each of which comes with its time to live in seconds."""

    @abstractmethod
    def clear(self, namespaces: Sequence[Namespace] | None = None) -> None:
        """Remove the values in these namespaces, or all of them."""

    async def aget(self, keys: Sequence[FullKey]) -> dict[FullKey, Any]:
        return self.get(keys)

    async def aset(self, pairs: Entries) -> None:
        self.set(pairs)

    async def aclear(self, namespaces: Sequence[Namespace] | None = None) -> None:
        self.clear(namespaces)


class _Entry(NamedTuple):
    """A cached value as the serializer has encoded it, and the time when it expires."""

    encoded: Any
    expires_at: float


class InMemoryCache(BaseCache):
    """A node cache that keeps its results for as long as the process lives."""

    def __init__(self, *, serde: Any = None) -> None:
        super().__init__(serde=serde)
        self._lock = threading.Lock()
        self._entries: dict[FullKey, _Entry] = {}
        self._sweep_at_size = 1024

    def get(self, keys: Sequence[FullKey]) -> dict[FullKey, Any]:
        now = time.time()
        with self._lock:
            found = {key: self._entries[key] for key in keys if key in self._entries}
        live = {key: it.encoded for key, it in found.items() if now < it.expires_at}
        return {key: self.serde.loads_typed(encoded) for key, encoded in live.items()}

    def set(self, pairs: Entries) -> None:
        now = time.time()
        entries = {
            key: _Entry(self.serde.dumps_typed(value), math.inf if ttl is None else now + ttl)
            for key, (value, ttl) in pairs.items()
        }
        with self._lock:
            self._entries |= entries
            if len(self._entries) > self._sweep_at_size:
                self._entries = {
                    key: it for key, it in self._entries.items() if now < it.expires_at
                }
                self._sweep_at_size = max(1024, 2 * len(self._entries))

    def clear(self, namespaces: Sequence[Namespace] | None = None) -> None:
        with self._lock:
            entries = () if namespaces is None else self._entries.items()
            self._entries = {
                (namespace, key): entry
                for (namespace, key), entry in entries
                if namespace not in (namespaces or ())
            }
