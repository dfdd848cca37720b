"""The type that a flow wants for an input, and what can be told of a value from that.

An annotation is reduced to a few kinds, and whatever is not understood is `ANY`. That is enough to
tell how to read text that has no type of its own, and to notice a value that cannot be right. It
can also be stored with a run, for a process that has none of the user's code.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any, Literal

from towpath.common.text import did_you_mean, listing
from towpath.core.names import is_storable
from towpath.core.values import ATOMS

Kind = Literal[
    "any", "none", "str", "path", "bool", "int", "float", "decimal", "date", "datetime", "time",
    "duration", "choice", "list", "tuple", "dict", "record", "union", "other",
]  # fmt: skip
Place = tuple[Any, ...]
"""The keys and positions that lead to a part of an input."""

_COLLECTIONS = (list, tuple, set, frozenset)
_MOST_PARTS_CHECKED, _MOST_PARTS_STORED = 1000, 300
_FLAGS = ("is_converted", "has_parser", "is_closed")


@dataclass(frozen=True, eq=False)
class InputType:
    """One annotation, reduced to what is needed to read and to check a value.

    A value has to be an instance of one of `classes`, if there are any. `parts` are a union's
    options, a list's item, a tuple's items, or a dict's key and value. `read_fields` is called
    late, since a record may contain itself.
    """

    kind: Kind
    name: str
    classes: tuple[type, ...] = ()
    parts: Sequence[InputType] = ()
    choices: Sequence[Any] = ()
    read_fields: Callable[[], Mapping[str, InputType]] = dict
    bounds: Mapping[str, float] = field(default_factory=dict)  # As pydantic's `Field` names them.
    is_converted: bool = False  # The flow converts the value, so text will do for a date.
    has_parser: bool = False  # The user's own code reads the value first, and may accept anything.
    is_closed: bool = False  # It is a record that would drop a key that is none of its fields.

    @cached_property
    def fields(self) -> Mapping[str, InputType]:
        return self.read_fields()

    @property
    def options(self) -> Sequence[InputType]:
        return self.parts if self.kind == "union" else (self,)

    @cached_property
    def kinds(self) -> frozenset[Kind]:
        """Return the kinds of value that it allows, apart from None."""
        return frozenset(it.kind for it in self.options if it.kind != "none")

    @cached_property
    def all_choices(self) -> list[Any]:
        return [choice for it in self.options for choice in it.choices]

    @property
    def is_container(self) -> bool:
        """Return whether only a list or a mapping will do, or perhaps None."""
        return bool(self.kinds) and self.kinds <= {"list", "tuple", "dict", "record"}

    @cached_property
    def key_type(self) -> InputType:
        found = [it.parts[0] for it in self.options if it.kind == "dict"]
        return union_of([*found, TEXT] if "record" in self.kinds else found)

    def value_at(self, key: Any) -> InputType:
        """Return the type of what a mapping of this type holds under the key."""
        found = [it.parts[1] for it in self.options if it.kind == "dict"]
        return union_of(found + [it.fields[key] for it in self.options if key in it.fields])

    def item_at(self, index: int) -> InputType:
        """Return the type of what a list or a tuple of this type holds at the position."""
        if self.kind == "list":
            return self.parts[0]
        found = [it.parts[0] for it in self.options if it.kind == "list"]
        tuples = (it for it in self.options if it.kind == "tuple" and index < len(it.parts))
        return union_of(found + [it.parts[index] for it in tuples])

    def allows(self, value: Any) -> bool:
        """Return whether the value may be of this type, without looking inside it."""
        if self.kind == "union":
            return any(it.allows(value) for it in self.parts)
        if self.kind == "choice" and not self.classes:
            return is_among(value, self.choices)
        if not self.classes or isinstance(value, self.classes):
            return True
        # A notebook, or a reload, makes a class anew while its old instances live on.
        own = {(it.__module__, it.__qualname__) for it in type(value).__mro__}
        return any((it.__module__, it.__qualname__) in own for it in self.classes)


ANY = InputType("any", "Any")
NONE = InputType("none", "None", (type(None),))
TEXT = InputType("str", "str", (str,))


def union_of(types: Sequence[InputType]) -> InputType:
    """Return a type that allows what any of these does. Of no types, that is `ANY`."""
    if len(types) == 1:
        return types[0]
    options = [option for it in types for option in it.options]
    if not options or any(it.kind == "any" for it in options):
        return ANY
    name = " | ".join(dict.fromkeys(it.name for it in options))
    return InputType("union", name, parts=options, has_parser=any(it.has_parser for it in types))


def record_of(fields: Mapping[str, InputType], name: str = "record") -> InputType:
    """Return the type of a mapping that has these fields."""
    return InputType("record", name, read_fields=lambda: fields)


def is_among(value: Any, choices: Sequence[Any]) -> bool:
    """Return whether the value is one of the choices, even if it cannot be compared."""
    try:
        return value in choices
    except (TypeError, ValueError):  # An array has no single truth value.
        return False


def spelled(place: Place) -> str:
    """Return a place as it is shown in a message, such as `'orders[2].day'`."""
    first, *rest = place
    steps = (f".{it}" if isinstance(it, str) else f"[{it!r}]" for it in rest)
    return repr((str(first) + "".join(steps))[:120])


def not_a_choice(value: Any, wanted: InputType, place: Place) -> str:
    """Return a sentence that says that the value is none of the type's choices."""
    choices = wanted.all_choices
    close = did_you_mean(value, (it for it in choices if isinstance(it, str)))
    return (
        f"The input {spelled(place)} must be one of {listing(choices)}, not {value!r:.60}.{close}"
    )


def misfit_in(value: Any, wanted: InputType, place: Place) -> str | None:
    """Return a sentence about the first part of the value that cannot be of its type.

    Only so many parts are looked at, and only in the built-in containers, so that the check is
    cheap and uses up no iterator.
    """
    pending, room = [(place, value, wanted)], _MOST_PARTS_CHECKED
    for place, value, wanted in pending:
        if wanted.kind == "any" or wanted.is_converted or wanted.has_parser:
            continue
        if type(value) in ATOMS and type(value) in wanted.classes:  # By far the most common.
            continue
        options = [it for it in wanted.options if it.allows(value)]
        if not options:
            return _misfit(value, wanted, place)
        if all(it.parts or it.kind == "record" for it in options):
            parts = list(islice(parts_of(value, union_of(options), place), room))
            pending += parts
            room -= len(parts)
    return None


def _misfit(value: Any, wanted: InputType, place: Place) -> str:
    if all(it.kind == "choice" and not it.classes for it in wanted.options if it.kind != "none"):
        return not_a_choice(value, wanted, place)
    found = "None" if value is None else f"of type {type(value).__name__}"
    return f"The input {spelled(place)} is {found}, and is annotated {wanted.name}."


def parts_of(value: Any, wanted: InputType, place: Place) -> Iterator[tuple[Place, Any, InputType]]:
    """Yield the keys, values or items of a built-in container, each with its place and type."""
    if isinstance(value, dict):
        for key, item in value.items():
            if "record" not in wanted.kinds:
                yield (*place, key), key, wanted.key_type
            yield (*place, key), item, wanted.value_at(key)
    elif isinstance(value, _COLLECTIONS):
        for index, item in enumerate(value):
            yield (*place, index), item, wanted.item_at(index)


def as_data(wanted: InputType) -> dict[str, Any]:
    """Return the type as plain data for a flow's shape. What does not fit there becomes `ANY`."""
    room = _MOST_PARTS_STORED

    def data(it: InputType, around: tuple[str, ...]) -> dict[str, Any]:
        nonlocal room
        room -= 1 + len(it.choices)
        if room < 0 or (it.kind == "record" and it.name in around):
            return {"kind": "any"}
        if not all(map(_is_plain, it.choices)):
            return {"kind": "other"}
        around = (*around, it.name) if it.kind == "record" else around
        found = {
            "kind": it.kind,
            "parts": [data(part, around) for part in it.parts],
            "fields": {key: data(part, around) for key, part in it.fields.items()},
            "choices": list(it.choices),
            "bounds": dict(it.bounds),
            **{flag: getattr(it, flag) for flag in _FLAGS},
        }
        return {key: value for key, value in found.items() if value}

    return data(wanted, ())


def _is_plain(choice: Any) -> bool:
    if type(choice) is str:
        return is_storable(choice)
    return choice is None or (type(choice) in (bool, int) and abs(choice) < 2**63)


def from_data(data: Mapping[str, Any]) -> InputType:
    """Undo `as_data`, as far as that is possible without the user's classes."""
    from datetime import date, datetime, time
    from decimal import Decimal

    classes: dict[str, tuple[type, ...]] = {
        **{it.__name__.lower(): (it,) for it in (str, bool, int, Decimal, date, datetime, time)},
        "none": NONE.classes,
        "float": (float, int),
    }
    fields = {key: from_data(it) for key, it in data.get("fields", {}).items()}
    return InputType(
        data["kind"],
        data["kind"],
        classes.get(data["kind"], ()),
        [from_data(it) for it in data.get("parts", ())],
        data.get("choices", ()),
        lambda: fields,
        data.get("bounds", {}),
        **{flag: data.get(flag, False) for flag in _FLAGS},
    )
