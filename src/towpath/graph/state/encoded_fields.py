"""Fields that pydantic decodes as it validates them, such as `Json[...]` and `Base64Str`.

A state's values are validated for each node, so the state must hold such a field as it was given.
An instance holds it decoded, and a second decoding would fail or give another value.
"""

from functools import lru_cache
from typing import Any, get_args

_MARKS = ("Json", "EncodedStr", "EncodedBytes")


def encode_again(pairs: list[tuple[str, Any]], given: type, state: Any) -> list[tuple[str, Any]]:
    """Return the values of an instance of `given` with those encoded that `state` will decode."""
    if not (hasattr(given, "__pydantic_fields__") and hasattr(state, "__pydantic_fields__")):
        return pairs
    decoded, adapters = _adapters(given), _adapters(state)
    return [
        (key, adapters[key].dump_python(value, round_trip=True, by_alias=True, warnings=False))
        if key in decoded and key in adapters
        else (key, value)
        for key, value in pairs
    ]


@lru_cache(maxsize=256)
def _adapters(cls: Any) -> dict[str, Any]:
    """Return a `TypeAdapter` for each field of the class that is decoded."""
    from pydantic import ConfigDict, TypeAdapter

    hints = {name: it.rebuild_annotation() for name, it in cls.__pydantic_fields__.items()}
    config = ConfigDict(arbitrary_types_allowed=True)
    return {name: TypeAdapter(it, config=config) for name, it in hints.items() if _is_decoded(it)}


def _is_decoded(hint: Any) -> bool:
    cls = hint if isinstance(hint, type) else type(hint)
    is_mark = cls.__module__ == "pydantic.types" and cls.__name__ in _MARKS
    return is_mark or any(map(_is_decoded, get_args(hint)))
