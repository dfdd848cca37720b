"""State that pools, or breakers, of one name have in common. It lasts as long as one of them."""

import threading
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from towpath.core.errors import InvalidFlowError
from towpath.core.names import check_name
from towpath.core.policies.limits import DEFAULT_LIMITS
from towpath.system.diagnostics import warn


class Shared:
    settings: dict[str, Any] | None = None


S = TypeVar("S", bound=Shared)

_by_name: WeakValueDictionary[tuple[str, str], Any] = WeakValueDictionary()
_lock = threading.Lock()


def shared(cls: type[S], kind: str, name: str, **settings: Any) -> S:
    check_name(name, f"A {kind}'s name", DEFAULT_LIMITS, InvalidFlowError)
    with _lock:
        state: S = _by_name.setdefault((kind, name), cls())
        before = state.settings
        vars(state).update(settings, settings=settings)
    if before not in (None, settings):
        warn(
            f"There already is a {kind} {name!r} with {before}, and both now have {settings}. "
            "To keep them apart, give them different names."
        )
    return state


def all_shared(kind: str) -> dict[str, Any]:
    with _lock:
        return {name: state for (its_kind, name), state in _by_name.items() if its_kind == kind}
