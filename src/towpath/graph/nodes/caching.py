"""The node cache: a task whose input has been seen before gives the result that it gave then."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from towpath.common.generics import Subscriptable
from towpath.common.hashing import digest
from towpath.compat.direct_writes import adopt_writes, with_writes
from towpath.core.errors import InvalidFlowError
from towpath.graph.nodes.callables import name_of
from towpath.graph.nodes.contracts import unguarded
from towpath.runtime.drivers.maybe_async import MaybeAsync
from towpath.runtime.tasks.attempt import Attempt
from towpath.store.cache import encode
from towpath.system.diagnostics import warn


def default_cache_key(*args: Any, **kwargs: Any) -> str | bytes:
    """Encode the arguments so that equal ones give the same key, in whatever order a dict is."""
    return encode(_in_any_order([args, kwargs]), "a cache key (see CachePolicy's key_func)")


@dataclass(frozen=True, kw_only=True)
class CachePolicy(Subscriptable):
    """Says how the results of a node or a task are cached.

    `key_func` is called as the task is. `ttl` is in seconds, and None is for ever.
    """

    key_func: Callable[..., str | bytes] = default_cache_key
    ttl: int | float | None = None


class Cached:
    """The caching of one node or `@task`, under a namespace of its own in the run's cache."""

    def __init__(self, policy: CachePolicy, function: Any, name: str = "") -> None:
        self._who = f"Node {name!r}" if name else f"Task {name_of(function)!r}"
        if not all(hasattr(policy, it) for it in ("key_func", "ttl")):
            raise InvalidFlowError(
                f"{self._who} has the cache_policy {policy!r:.60}. Use CachePolicy(ttl=...)."
            )
        self._policy = policy
        own = getattr(function, "__qualname__", None)
        identity = "__dynamic__" if own is None else f"{function.__module__}.{own}"
        self.namespace = ("__pregel_ns_writes", identity, *([name] if name else []))

    def call(
        self, attempt: Attempt, is_async: bool, work: Callable[[], Any], *args: Any, **kwargs: Any
    ) -> MaybeAsync[Any]:
        """Return the cached result for these arguments, or call `work` and cache its result."""
        cache = attempt.flow.options.cache
        if cache is None:
            warn(
                f"{self._who} has a cache_policy, and the run has no cache, so nothing is cached. "
                "Pass cache=InMemoryCache() to compile() or @entrypoint()."
            )
            return (yield work())
        key = self._policy.key_func(*args, **kwargs)
        full_key = (self.namespace, digest(key.encode() if isinstance(key, str) else key, 16).hex())
        found = yield (cache.aget if is_async else cache.get)([full_key])
        if full_key in found:
            attempt.was_cached = True
            return adopt_writes(found[full_key], attempt)
        result = with_writes(unguarded((yield work())), attempt)
        if not attempt.has_asked:
            yield (cache.aset if is_async else cache.set)({full_key: (result, self._policy.ttl)})
        return adopt_writes(result, attempt)


def _in_any_order(value: Any) -> Any:
    """Return the value with the keys of each dict in it sorted."""
    if type(value) is dict:
        return {key: _in_any_order(value[key]) for key in sorted(value, key=repr)}
    return type(value)(map(_in_any_order, value)) if type(value) in (list, tuple) else value
