"""Finding the parts of a type whose JSON Schema does not tell all that pydantic would take.

A validator that runs first may make a list of "a, b", and a model may strip its text before it
matches a pattern. Whoever checks an answer without the type has to leave such parts to the task.
"""

from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any

# The kinds of pydantic's core schemas that take what their JSON Schemas say.
_WRAPPERS = {"dataclass", "default", "definitions", "function-after", "model", "nullable"}
_RECORDS = {"dataclass-args", "model-fields", "typed-dict"}
_PLAIN = _WRAPPERS | _RECORDS | {
    "any", "bool", "bytes", "dataclass-field", "date", "datetime", "decimal", "definition-ref",
    "dict", "enum", "float", "frozenset", "int", "list", "literal", "model-field", "none", "set",
    "str", "tagged-union", "time", "timedelta", "tuple", "typed-dict-field", "union", "uuid",
}  # fmt: skip
_LOOSENING = {
    "coerce_numbers_to_str", "custom_init", "on_error", "populate_by_name",
    "pydantic_js_annotation_functions", "pydantic_js_extra", "str_strip_whitespace", "str_to_lower",
    "str_to_upper", "strip_whitespace", "to_lower", "to_upper", "validate_by_name",
}  # fmt: skip
_HOLD_SCHEMAS = ("schema", "items_schema", "keys_schema", "values_schema", "extras_schema")

_Schema = Mapping[str, Any]


def unchecked_places(core_schema: _Schema) -> list[list[str]]:
    """Return the keys that lead to each such part. The type as a whole has no keys."""
    definitions = {it["ref"]: it for it in core_schema.get("definitions", ())}
    return [list(it) for it in _places(core_schema, (), definitions, frozenset())]


def _places(
    schema: _Schema, place: tuple[str, ...], definitions: _Schema, around: frozenset[str]
) -> Iterator[tuple[str, ...]]:
    if not _has_loose_part(schema, definitions, set()):
        return
    kind, reference = schema["type"], schema.get("schema_ref")
    if _is_loose(schema) or reference in around:
        yield place
    elif reference is not None:
        yield from _places(definitions[reference], place, definitions, around | {reference})
    elif kind in _WRAPPERS or kind.endswith("-field"):
        yield from _places(schema["schema"], place, definitions, around)
    elif kind in _RECORDS and "extras_schema" not in schema:
        for name, field in _fields(schema).items():
            key = field.get("validation_alias", name)
            yield from _places(field, (*place, key), definitions, around)
    else:
        yield place


def _has_loose_part(schema: _Schema, definitions: _Schema, seen: set[str]) -> bool:
    if (reference := schema.get("schema_ref")) is not None and reference not in seen:
        seen.add(reference)
        if _has_loose_part(definitions[reference], definitions, seen):
            return True
    return _is_loose(schema) or any(_has_loose_part(it, definitions, seen) for it in _parts(schema))


def _is_loose(schema: _Schema) -> bool:
    """Return whether this part of a type, leaving aside its own parts, takes more than it says."""
    settings = {**schema, **schema.get("config", {}), **schema.get("metadata", {})}
    aliases = (it.get("validation_alias", "") for it in _fields(schema).values())
    return (
        schema["type"] not in _PLAIN
        or any(settings.get(it) for it in _LOOSENING)
        or settings.get("validate_by_alias") is False
        or (schema["type"] == "enum" and _reads_other_values(schema["cls"]))
        or not all(isinstance(it, str) for it in aliases)
        or not isinstance(schema.get("pattern", ""), str)  # A compiled one may have flags.
        # These are bounds on what a validator has returned, or a function that chooses a form.
        or (schema["type"] == "function-after" and "pydantic_js_updates" in settings)
        or callable(schema.get("discriminator"))
    )


def _reads_other_values(enum: type) -> bool:
    return any("_missing_" in vars(it) for it in enum.__mro__ if it is not Enum)


def _fields(schema: _Schema) -> Mapping[str, _Schema]:
    fields = schema.get("fields", {}) if schema["type"] in _RECORDS else {}
    return fields if isinstance(fields, dict) else {it["name"]: it for it in fields}


def _parts(schema: _Schema) -> Iterator[_Schema]:
    yield from _fields(schema).values()
    choices = schema.get("choices", ())
    for choice in choices.values() if isinstance(choices, dict) else choices:
        yield choice[0] if isinstance(choice, tuple) else choice  # It may have a label.
    for part in (schema[key] for key in _HOLD_SCHEMAS if key in schema):
        yield from part if isinstance(part, list) else [part]
