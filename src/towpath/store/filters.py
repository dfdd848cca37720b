"""Matching items against a filter. It is done in Python, so that no filter becomes SQL."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

from towpath.store.base import MatchCondition, Namespace

_ORDERINGS: dict[str, Callable[[Any, Any], Any]] = {
    "$gt": operator.gt,
    "$gte": operator.ge,
    "$lt": operator.lt,
    "$lte": operator.le,
}
_OPERATORS = {"$eq": operator.eq, "$ne": operator.ne, **_ORDERINGS}


def passes(value: Any, filter: Mapping[str, Any]) -> bool:
    """Return whether an item's value meets every condition of the filter."""
    return all(_matches(_field(value, key), wanted) for key, wanted in filter.items())


def fits(namespace: Namespace, condition: MatchCondition) -> bool:
    """Return whether the namespace begins or ends as the condition asks."""
    size = len(condition.path)
    part = namespace[:size] if condition.match_type == "prefix" else namespace[-size:]
    pairs = zip(condition.path, part, strict=False)
    return len(part) == size and all(wanted in ("*", label) for wanted, label in pairs)


def _field(value: Any, key: str) -> Any:
    """Return a field of the value. A key with dots is a path, unless the value has that key."""
    if not isinstance(value, Mapping):
        return None
    if key in value:
        return value[key]
    first, has_more, rest = str(key).partition(".")
    return _field(value.get(first), rest) if has_more else None


def _matches(actual: Any, wanted: Any) -> bool:
    if isinstance(wanted, Mapping):
        if any(str(key).startswith("$") for key in wanted):
            return all(_compare(name, actual, operand) for name, operand in wanted.items())
        return isinstance(actual, Mapping) and passes(actual, wanted)
    if isinstance(wanted, list | tuple):
        is_alike = isinstance(actual, list | tuple) and len(actual) == len(wanted)
        return is_alike and all(map(_matches, actual, wanted))
    return bool(actual == wanted)


def _compare(name: str, actual: Any, operand: Any) -> bool:
    if name not in _OPERATORS:
        raise ValueError(f"Unsupported operator: {name}. Use one of {', '.join(_OPERATORS)}.")
    if name in _ORDERINGS and None not in (numbers := (_number(actual), _number(operand))):
        actual, operand = numbers
    try:
        return bool(_OPERATORS[name](actual, operand))
    except TypeError:  # The item lacks the field, or has something else in it.
        return False


def _number(value: Any) -> int | float | None:
    try:
        return value if isinstance(value, int) else float(value)
    except (TypeError, ValueError):
        return None
