"""Checking a value, such as an answer, against a JSON Schema, with the jsonschema library.

Neither the value nor the schema is trusted to be small or to make sense. Nothing is fetched, and
all of a check shares one allowance of processor time. Patterns are matched by the regex library,
since a match of the standard library cannot be stopped.

Importing jsonschema takes a tenth of a second, so import this module on use.
"""

import math
import time
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, cached_property, partial
from itertools import islice
from typing import Any

import regex
from jsonschema import Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import UnknownType
from referencing import Registry
from referencing.exceptions import Unresolvable

from towpath.common.text import listing
from towpath.core.inputs.types import Place
from towpath.system.diagnostics import warn

_SECONDS = 2.0
_DEEPEST = 150  # Keywords within keywords, each of which takes a few frames of the stack.
_MOST_MISFITS = 20
_MOST_UNEVALUATED = 5000  # The library's time for `unevaluated...` grows with the square of this.
_MOST_REPEATS = 100_000  # The regex library writes out each repeat that a pattern demands.

_ARRAYS = (list, tuple, set, frozenset)
_JSON = (str, int, float, type(None), Mapping, *_ARRAYS)
_HOLD_DATA = {"const", "default", "enum", "examples"}
_HOLD_NAMES = {"$defs", "definitions", "dependentSchemas", "patternProperties", "properties"}
_BOOLEANS: dict[Any, bool] = {
    **dict.fromkeys((1, "1", "on", "t", "true", "y", "yes"), True),
    **dict.fromkeys((0, "0", "off", "f", "false", "n", "no"), False),
}
_PHRASES = {
    "const": "must be {!r:.80}",
    "minimum": "must be at least {}",
    "maximum": "must be at most {}",
    "exclusiveMinimum": "must be more than {}",
    "exclusiveMaximum": "must be less than {}",
    "multipleOf": "must be a multiple of {}",
    "minLength": "must have {} or more characters",
    "maxLength": "must have {} or fewer characters",
    "minItems": "must have {} or more items",
    "maxItems": "must have {} or fewer items",
    "minProperties": "must have {} or more keys",
    "maxProperties": "must have {} or fewer keys",
    "pattern": "must match the pattern {:.200}",
    "uniqueItems": "must not have the same item twice",
    "anyOf": "fits none of the forms that it may have",
    "oneOf": "must fit exactly one of the forms that it may have",
}
_MISSING = "is missing"

_Keyword = Callable[[Any, Any, Any, Any], Iterable[ValidationError] | None]


def misfits(value: Any, schema: Any) -> dict[Place, str]:
    """Return a phrase, such as "must be at least 1", for each place that the schema refuses."""
    try:
        return dict(_Check(value, is_lax=False).against(schema))
    except _GaveUp:
        return {(): "is too large or too deep for its schema, or its patterns, to be checked"}


def misfits_of_type(
    value: Any, schema: Mapping[str, Any], unchecked: Collection[Iterable[str]]
) -> dict[Place, str]:
    """Do as `misfits`, for the schema of a type that pydantic will check the value against later.

    What pydantic may convert is let through. So is all at the `unchecked` places, where the schema
    does not tell what the type takes. Of the value as a whole, the outline is always checked.
    """
    places = [tuple(it) for it in unchecked]
    if () in places:
        schema, places = _outline(schema, value), []
    try:
        found = list(_Check(value, is_lax=True).against(schema))
    except _GaveUp:
        return {}
    return {
        place: phrase
        for place, phrase in found
        if not any(place[: len(it)] == it and (place, phrase) != (it, _MISSING) for it in places)
    }


def _outline(schema: Mapping[str, Any], value: Any) -> dict[str, Any]:
    kind = schema.get("type")
    if kind in ("boolean", "integer", "number") and isinstance(value, str | int | float):
        return {}
    kept = ("type", "enum" if kind == "string" else "", "required" if kind == "object" else "")
    return {key: schema[key] for key in kept if key in schema}


class _GaveUp(Exception):
    """The check would take too much time, or too much of the stack."""


@dataclass
class _Check:
    """One check of one value."""

    value: Any
    is_lax: bool  # pydantic will convert the value, so "3" will do for an integer.
    depth: int = 0
    deadline: float = math.inf

    def against(self, schema: Any) -> Iterator[tuple[Place, str]]:
        if not isinstance(schema, dict):
            return
        names_draft = isinstance(schema.get("$schema"), str)
        draft = validators.validator_for(schema if names_draft else {}, Draft202012Validator)
        validator_class = _guarded(draft)
        self.deadline, token = time.thread_time() + _SECONDS, _check.set(self)
        try:
            # An empty registry, since the library's own would fetch a remote `$ref`.
            validator = validator_class(self._prepared(schema), registry=Registry())
            errors = islice(validator.iter_errors(self.value), _MOST_MISFITS)
            found = [it for error in errors for it in _described(error)]
        except (TimeoutError, RecursionError, OverflowError, ValueError):
            raise _GaveUp from None  # The last two are for numbers of thousands of digits.
        finally:
            _check.reset(token)
        yield from found[:_MOST_MISFITS]

    def seconds_left(self) -> float:
        if (left := self.deadline - time.thread_time()) <= 0:
            raise _GaveUp
        return left

    def matches(self, pattern: str, text: str) -> bool:
        """Return whether the text has a match. A pattern that is not valid matches any text."""
        compiled = _compiled(pattern)
        left = self.seconds_left()
        return compiled is None or bool(compiled.search(text, timeout=left, concurrent=True))

    def _prepared(self, schema: Any) -> Any:
        """Return a copy of the schema with nothing that would lead the library around our guards.

        At a `$schema` it would go on with a validator of its own. Three of its keywords match keys
        against `patternProperties`, so those become the `properties` that the value's keys match.
        """
        if isinstance(schema, list | tuple):
            return [self._prepared(it) for it in schema]
        if not isinstance(schema, dict):
            return schema
        copy = {}
        for key, it in schema.items():
            if key in _HOLD_NAMES and isinstance(it, dict):
                copy[key] = {name: self._prepared(part) for name, part in it.items()}
            elif key != "$schema":
                copy[key] = it if key in _HOLD_DATA else self._prepared(it)
        if isinstance(patterns := copy.pop("patternProperties", None), dict):
            properties = copy.setdefault("properties", {})
            for pattern, part in patterns.items():
                for key in (it for it in self._keys if self.matches(str(pattern), str(it))):
                    properties[key] = {"allOf": [properties.get(key, True), part]}
        return copy

    @cached_property
    def _keys(self) -> set[Any]:
        """The keys of all the mappings in the value."""
        keys, pending = set[Any](), [self.value]
        while pending and self.seconds_left():
            if isinstance(part := pending.pop(), Mapping):
                keys.update(part)
                pending += part.values()
            elif isinstance(part, _ARRAYS):
                pending += part
        return keys


_check: ContextVar[_Check] = ContextVar("check")


def _compiled(pattern: str) -> Any:
    counts = regex.findall(r"(\)?)\{(\d+)", pattern)
    of_groups = math.prod(int(count) or 1 for bracket, count in counts if bracket)
    of_others = sum(int(count) for bracket, count in counts if not bracket)
    if of_groups * max(of_others, 1) > _MOST_REPEATS:
        raise _GaveUp
    try:
        return regex.compile(pattern)
    except regex.error as error:
        _warn_unchecked(f"pattern {pattern!r:.80}", str(error))
        return None


def _warn_unchecked(what: str, why: str) -> None:
    if not _check.get().is_lax:
        warn(f"A JSON Schema's {what} is not checked: {why}. Mend the schema.")


# The library's keywords


@cache
def _guarded(draft: Any) -> Any:
    """Return the validator class of one draft of JSON Schema, with each keyword guarded."""

    def keywords_of(schema: Any) -> Any:
        _check.get().seconds_left()
        return schema.items()

    own = {"multipleOf": _multiple_of, "pattern": _pattern, "uniqueItems": _unique_items}
    return validators.create(
        draft.META_SCHEMA,
        {name: partial(_apply, name, it) for name, it in (draft.VALIDATORS | own).items()},
        type_checker=draft.TYPE_CHECKER,
        id_of=draft.ID_OF,
        applicable_validators=keywords_of,
    )


def _apply(
    name: str, keyword: _Keyword, validator: Any, argument: Any, value: Any, schema: Any
) -> list[ValidationError]:
    """Apply one keyword to one part of the value. One that makes no sense is warned of."""
    check = _check.get()
    if not isinstance(value, _JSON) and (check.is_lax or hasattr(value, "__dict__")):
        return []  # It may be an instance of the class that the schema describes.
    if isinstance(value, Mapping | tuple | set | frozenset) and not isinstance(value, dict):
        value = dict(value) if isinstance(value, Mapping) else list(value)
    if check.is_lax:
        if _is_left_to_pydantic(name, value, schema):
            return []
        value = _converted(value, schema.get("type"))
        keyword = Draft202012Validator.VALIDATORS["anyOf"] if name == "oneOf" else keyword
    is_long = isinstance(value, list | dict) and len(value) > _MOST_UNEVALUATED
    if check.depth > _DEEPEST or (is_long and name.startswith("unevaluated")):
        raise _GaveUp
    check.depth += 1
    try:
        return list(islice(keyword(validator, argument, value, schema) or (), _MOST_MISFITS))
    except Unresolvable:
        _warn_unchecked(f"reference {argument!r:.80}", "it is not within the schema")
    except (AttributeError, TypeError, UnknownType, ZeroDivisionError):
        _warn_unchecked(f"keyword {name!r}", f"it cannot be {argument!r:.80}")
    finally:
        check.depth -= 1
    return []


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[ValidationError]:
    if isinstance(value, str) and not _check.get().matches(pattern, value):
        yield ValidationError("")


def _multiple_of(validator: Any, step: Any, value: Any, schema: Any) -> Iterator[ValidationError]:
    """Compare the numbers as they are written, since as floats 0.07 is no multiple of 0.01."""
    if not validator.is_type(value, "number"):
        return
    if not math.isfinite(value) or Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError("")


def _unique_items(validator: Any, on: bool, value: Any, schema: Any) -> Iterator[ValidationError]:
    """Hash the items, which the library would compare each with each."""
    if on and isinstance(value, list) and len({*map(_hashable, value)}) < len(value):
        yield ValidationError("")


def _hashable(value: Any) -> Hashable:
    """Return a key that two values share if they are equal as JSON."""
    _check.get().seconds_left()
    if isinstance(value, Mapping):
        return frozenset((key, _hashable(it)) for key, it in value.items())
    if isinstance(value, _ARRAYS):
        return tuple(map(_hashable, value))
    return (isinstance(value, bool), value) if isinstance(value, Hashable) else id(value)


# What pydantic converts


def _is_left_to_pydantic(name: str, value: Any, schema: Mapping[str, Any]) -> bool:
    is_set = schema.get("uniqueItems") and name in ("uniqueItems", "maxItems")  # It drops repeats.
    is_timestamp = "format" in schema and isinstance(value, int | float)
    is_inexact = name == "multipleOf" and schema.get("type") != "integer"
    return bool(is_set or is_timestamp or is_inexact)


def _converted(value: Any, kind: Any) -> Any:
    """Return the number or the boolean that pydantic would read the value as, or else the value."""
    if not isinstance(value, str | int | float):
        return value
    if kind == "boolean":
        return _BOOLEANS.get(value.lower() if isinstance(value, str) else value, value)
    if kind in ("integer", "number") and isinstance(value, str | bool):
        for read in (int, float):
            with suppress(ValueError):
                return read(value)
    return value


# Saying what is wrong


def _described(error: Any) -> Iterator[tuple[Place, str]]:
    """Yield each place that one of the library's errors is about, with a phrase for it."""
    place, name, argument = tuple(error.absolute_path), error.validator, error.validator_value
    if name == "required" and isinstance(argument, list):
        yield from (((*place, key), _MISSING) for key in argument if key not in error.instance)
    elif name == "additionalProperties":
        extras = (key for key in error.instance if key not in error.schema.get("properties", ()))
        yield from (((*place, key), "is not asked for") for key in islice(extras, _MOST_MISFITS))
    elif name == "type":
        kinds = [argument] if isinstance(argument, str) else argument
        yield place, f"must be of type {' or '.join(map(str, kinds))}"
    elif name == "enum":
        yield place, f"must be one of {listing(argument)}"
    elif name in ("anyOf", "oneOf") and (meant := _errors_of_meant_form(error)):
        yield from (it for inner in meant for it in _described(inner))
    elif name in ("minimum", "maximum") and error.schema.get(f"exclusive{name.title()}") is True:
        yield place, _PHRASES[f"exclusive{name.title()}"].format(argument)  # As draft 4 says it.
    elif name in _PHRASES:
        yield place, _PHRASES[name].format(argument)
    else:
        yield place, "is not allowed" if name is None else f"breaks the schema's rule {name!r}"


def _errors_of_meant_form(error: Any) -> list[Any]:
    """Return the errors of the only one of a union's forms that has the value's type and tag."""
    forms: dict[int, list[Any]] = {}
    for inner in error.context:
        forms.setdefault(inner.relative_schema_path[0] if inner.validator else -1, []).append(inner)
    meant = [
        errors
        for errors in forms.values()
        if not any((it.validator, len(it.path)) in (("type", 0), ("const", 1)) for it in errors)
    ]
    return meant[0] if len(meant) == 1 else []
