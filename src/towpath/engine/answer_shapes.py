"""What can be told of an answer from its question's JSON Schema, without the user's type."""

from collections.abc import Iterator, Mapping
from typing import Any

from towpath.core.errors import InvalidInputError
from towpath.core.names import listing
from towpath.engine.records import Question

_SCALARS = ("boolean", "integer", "number")
_JSON_TYPES: dict[str, type | tuple[type, ...]] = {
    "object": Mapping,
    "array": (list, tuple, set),
    "string": str,
    "boolean": bool,
    "integer": int,
    "number": (int, float),
}


def check_shape(value: Any, question: Question) -> None:
    """If the task has a type for it, it checks the rest when it is resumed."""
    for problem in _problems(value, question.response_schema, "it", question._is_checked):
        raise InvalidInputError(
            f"{value!r:.80} does not answer the question of {question.task!r}: {problem}. "
            "The question is still open."
        )


def _problems(value: Any, schema: Any, place: str, has_type: bool) -> Iterator[str]:
    if not isinstance(schema, dict) or hasattr(value, "__dict__"):  # An instance of the type.
        return
    kind = schema.get("type")
    # pydantic reads a number or a boolean from other scalars, and is the one to say if it can.
    may_be_read = has_type and kind in _SCALARS and isinstance(value, str | int | float)
    if isinstance(kind, str) and not (
        may_be_read or isinstance(value, _JSON_TYPES.get(kind, object))
    ):
        yield f"{place} must be of type {kind}"
    if "enum" in schema and (kind == "string" or not has_type) and value not in schema["enum"]:
        yield f"{place} must be one of {listing(schema['enum'])}"
    if kind == "object" and (lacks := [it for it in schema.get("required", ()) if it not in value]):
        yield f"{place} lacks {listing(lacks)}"
    if not has_type:
        yield from _problems_within(value, schema, place)


def _problems_within(value: Any, schema: dict[str, Any], place: str) -> Iterator[str]:
    if isinstance(value, int | float):
        if value < schema.get("minimum", value):
            yield f"{place} must be at least {schema['minimum']}"
        if value > schema.get("maximum", value):
            yield f"{place} must be at most {schema['maximum']}"
    elif isinstance(value, Mapping) and isinstance(properties := schema.get("properties"), dict):
        for key in (key for key in properties if key in value):
            yield from _problems(value[key], properties[key], repr(key), False)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _problems(item, schema.get("items"), f"each item of {place}", False)
