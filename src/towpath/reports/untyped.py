"""Text with no type of its own, as in YAML or after `--set`, read by the type that is wanted."""

import re
from dataclasses import dataclass
from typing import Any

from towpath.core.inputs.types import TEXT, InputType, Place, is_among, spelled
from towpath.core.superstep.commands import OVERWRITE
from towpath.system.diagnostics import warn

_WHOLE_NUMBER = re.compile(r"[-+]?[0-9]{1,4000}")
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_PADDED = re.compile(r"[-+]?0[0-9_]+")
_CODES = ("NO", "ON")  # YAML 1.1 takes Norway and Ontario for booleans.
_WORDS = ("yes", "no", "on", "off")
_FIRST_UNLIKE_OCTAL = 8


@dataclass(frozen=True, eq=False)
class Untyped:
    """A scalar as it was typed, and the value that it is usually taken for."""

    text: str
    usual: Any

    @property
    def may_be_code(self) -> bool:
        """Return whether it looks like a country or a postal code, and is usually misread."""
        return self.text in _CODES or _PADDED.fullmatch(self.text) is not None


def read_as(value: Any, wanted: InputType, place: Place = (), is_converted: bool = False) -> Any:
    """Return the value with each `Untyped` in it, at any depth, read as its type asks.

    `is_converted` says that a schema will convert the value, and is best given the text for that.
    """
    is_converted |= wanted.is_converted
    if isinstance(value, bool):  # JSON's reader has no hook for these.
        value = Untyped(str(value).lower(), value)
    if isinstance(value, Untyped):
        return _scalar(value, wanted, place, is_converted)
    if isinstance(value, dict):
        return _mapping(value, wanted, place, is_converted)
    if not isinstance(value, list | tuple | set):
        return value
    has_text = any(isinstance(getattr(it, "usual", it), str) for it in value)
    items = []
    for index, item in enumerate(value):
        item_type = wanted.item_at(index)
        if has_text and item_type.kind == "any" and getattr(item, "text", None) in _CODES:
            item_type = TEXT
        items.append(read_as(item, item_type, (*place, index), is_converted))
    return type(value)(items)


def takes_none(wanted: InputType, is_converted: bool = False) -> bool:
    """Return whether it is a schema's optional field, for which the word None is that value."""
    return (is_converted or wanted.is_converted) and any(it.kind == "none" for it in wanted.options)


def _mapping(
    value: dict[Any, Any], wanted: InputType, place: Place, is_converted: bool
) -> dict[Any, Any]:
    found = {}
    for written, item in value.items():
        text = getattr(written, "text", None)
        is_name = wanted.key_type.kind == "any" and str(text).lower() in _WORDS
        key = text if is_name else read_as(written, wanted.key_type, (*place, text), is_converted)
        if key in found:
            raise ValueError(f"the key {spelled((*place, key))} stands twice. Keep one")
        item_type = wanted if key == OVERWRITE else wanted.value_at(key)
        found[key] = read_as(item, item_type, (*place, key), is_converted)
    return found


def _scalar(scalar: Untyped, wanted: InputType, place: Place, is_converted: bool) -> Any:
    text, usual, kinds, choices = scalar.text, scalar.usual, wanted.kinds, wanted.all_choices
    if is_among(text, choices):
        return text
    if text == "None" and takes_none(wanted, is_converted):
        return None
    if usual is None:
        is_surname = text in ("Null", "NULL") and "str" in kinds and not wanted.allows(None)
        return text if is_surname else None
    if isinstance(usual, str):
        text = usual  # It differs where the text is in JSON's quotes.
    if kinds & {"str", "path"} and (scalar.may_be_code or not _is_wanted(usual, kinds, choices)):
        return text
    if _WHOLE_NUMBER.fullmatch(text) and (kinds & {"int", "float"} or is_among(int(text), choices)):
        return int(text)
    if _NUMBER.fullmatch(text) and "float" in kinds:
        return float(text)
    if _is_wanted(usual, kinds, choices):
        return usual
    is_scalar = not (wanted.kind == "any" or wanted.is_container)
    if (is_converted and is_scalar) or any(isinstance(it, str) for it in choices):
        return text
    is_doubtful = text in _CODES or (type(usual) is int and abs(usual) >= _FIRST_UNLIKE_OCTAL)
    if wanted.kind == "any" and scalar.may_be_code and is_doubtful and place:
        warn(
            f"The input {spelled(place)} is written {text}, and is read as {usual}. If it is "
            "text, put it in quotes or annotate it as str."
        )
    return usual


def _is_wanted(value: Any, kinds: frozenset[str], choices: list[Any]) -> bool:
    kind = type(value).__name__
    is_choice = any(type(it) is type(value) and it == value for it in choices)
    is_amount = kind in ("int", "float") and not kinds.isdisjoint(("float", "duration"))
    return kind in kinds or is_amount or is_choice
