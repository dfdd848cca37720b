"""Checking a value, such as an answer, against the common keywords of a JSON Schema."""

from collections.abc import Iterator, Mapping
from typing import Any

from towpath.common.text import listing

_SCALARS = ("boolean", "integer", "number")
_JSON_TYPES: dict[str, type | tuple[type, ...]] = {
    "object": Mapping,
    "array": (list, tuple, set),
    "string": str,
    "boolean": bool,
    "integer": int,
    "number": (int, float),
    "null": type(None),
}


def misfits(value: Any, schema: Any, place: str, has_type: bool) -> Iterator[str]:
    """Yield a phrase for each way in which the value at this place does not fit the schema.

    With `has_type`, the schema was made from a type that pydantic will check the value against
    later. Then only what pydantic cannot convert is refused here.
    """
    if not isinstance(schema, dict) or hasattr(value, "__dict__"):  # An instance of the type.
        return
    kind = schema.get("type")
    kinds = [kind] if isinstance(kind, str) else kind if isinstance(kind, list) else []
    may_be_read = has_type and kind in _SCALARS and isinstance(value, str | int | float)
    if kinds and not (
        may_be_read or any(isinstance(value, _JSON_TYPES.get(it, object)) for it in kinds)
    ):
        yield f"{place} must be of type {' or '.join(kinds)}"
        return
    if "enum" in schema and (kind == "string" or not has_type) and value not in schema["enum"]:
        yield f"{place} must be one of {listing(schema['enum'])}"
    if kind == "object" and (lacks := [it for it in schema.get("required", ()) if it not in value]):
        yield f"{place} lacks {listing(lacks)}"
    if not has_type:
        yield from _misfits_within(value, schema, place)


def _misfits_within(value: Any, schema: dict[str, Any], place: str) -> Iterator[str]:
    if isinstance(value, int | float):
        if value < schema.get("minimum", value):
            yield f"{place} must be at least {schema['minimum']}"
        if value > schema.get("maximum", value):
            yield f"{place} must be at most {schema['maximum']}"
    elif isinstance(value, Mapping) and isinstance(properties := schema.get("properties"), dict):
        for key in (key for key in properties if key in value):
            yield from misfits(value[key], properties[key], repr(key), False)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from misfits(item, schema.get("items"), f"each item of {place}", False)


def problems_in(error: Any) -> str:
    """Return the problems in a pydantic `ValidationError` on one line."""
    places = ((".".join(map(str, it["loc"])), it["msg"]) for it in error.errors())
    return "; ".join(f"{place}: {message}" if place else message for place, message in places)
