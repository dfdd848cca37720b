"""Converting JSON to the types that a flow's annotations name, for a request that asks for that.

JSON has no dates, enums or records, and a flow with no `input_schema` converts nothing itself. So a
form's date would reach its task as text.
"""

from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from towpath.common.text import listing
from towpath.core.inputs.refusals import invalid_at, on_one_line
from towpath.core.inputs.spellings import respelled
from towpath.core.inputs.types import ANY, InputType, Place, from_data, is_among
from towpath.core.plan import Plan, Shape
from towpath.core.superstep.channels import as_overwrite
from towpath.core.superstep.commands import OVERWRITE
from towpath.engine.client import Client
from towpath.engine.read.reader import RunReader

_OF_STORED_KIND = {"path": Path, "duration": timedelta}  # A stored type has no classes for these.


class Misfit(Exception):
    """A value cannot be converted. It has a phrase for each wrong place."""

    def __init__(self, phrases: Mapping[Place, str]) -> None:
        self.phrases = phrases


def converted_input(plan: Plan, input: Any) -> Any:
    """Return a run's input with its values converted, or raise an error that names the wrong ones.

    The inputs that are text, numbers, booleans or paths are left to `typed_input`.
    """
    if plan.schema is not None:
        return input
    if plan.whole_input is not None:
        return _converted_keys({(): input}, {(): plan.whole_input})[()]
    if not isinstance(input, dict):
        return input
    types = {key: it.type for key, it in plan.inputs.items() if it.scalar_type is None}
    return _converted_keys(input, types)


def converted_update(plan: Plan | None, shape: Shape, update: Mapping[str, Any]) -> dict[str, Any]:
    """Do as `converted_input`, for a fork's update."""
    types = input_types(plan, shape).items()
    return _converted_keys(update, {key: it for key, it in types if key not in shape.scalar_types})


def plan_at_hand(client: Client, run: RunReader) -> Plan | None:
    """Return the plan of the run's flow, if the server has its code."""
    return client.flows.plan_at_hand(run.started(), client.unnamed_flows.get(run.id))


def input_types(plan: Plan | None, shape: Shape) -> dict[str, InputType]:
    """Return the type of each key that a fork may set, from the flow or from what is stored."""
    stored = {key: shape.input_type(key) for key in shape.input_keys}
    for key, name in shape.scalar_types.items():
        if not shape.input_type(key).is_converted:
            stored[key] = from_data({"kind": name.lower()})
    if plan is None:
        return stored
    own = {**(plan.state_types or {}), **{key: it.type for key, it in plan.inputs.items()}}
    return {key: it if own.get(key, ANY) is ANY else own[key] for key, it in stored.items()}


def _converted_keys(values: Mapping[Any, Any], types: Mapping[Any, InputType]) -> dict[Any, Any]:
    """Convert the values that have a type, unless the flow's own schema will. `()` is the whole."""
    new, phrases = dict(values), dict[Place, str]()
    for key, value in values.items():
        if (wanted := types.get(key)) is None or wanted.is_converted:
            continue
        place = () if key == () else (key,)
        try:
            if (overwrite := as_overwrite(value)) is None:
                new[key] = converted(value, wanted, place)
            else:
                new[key] = {OVERWRITE: converted(overwrite.value, as_held(wanted), place)}
        except Misfit as misfit:
            phrases |= misfit.phrases
    if phrases:
        sentences = {place: f"It {phrase}." for place, phrase in phrases.items()}
        raise invalid_at(sentences, f"It does not fit its types: {on_one_line(phrases)}.")
    return new


def as_held(wanted: InputType) -> InputType:
    """Return the type of what a key holds, whatever else its reducer may take."""
    return replace(wanted, has_parser=False)


def converted(value: Any, wanted: InputType, place: Place = ()) -> Any:
    """Return a JSON value as this type, or raise `Misfit`. None stays None, whatever the type."""
    if value is None or wanted.kind == "any":
        return value
    if wanted.has_parser:  # The user's code reads it first, and may take what the type does not.
        with suppress(Misfit):
            return converted(value, as_held(wanted), place)
        return value
    misfits = []
    for option in sorted(wanted.options, key=lambda it: (it.kind == "none", not it.allows(value))):
        try:
            return _as_option(value, option, place)
        except Misfit as misfit:
            misfits.append(misfit)
    raise misfits[0]


def _as_option(value: Any, wanted: InputType, place: Place) -> Any:
    cls = next(iter(wanted.classes), _OF_STORED_KIND.get(wanted.kind))
    if wanted.kind in ("list", "tuple"):
        return _as_collection(value, wanted, place, cls)
    if wanted.kind == "dict" or (wanted.kind == "record" and cls in (dict, None)):
        if not isinstance(value, dict):
            raise Misfit({place: "must be an object"})
        key_type = wanted.key_type
        return {
            converted(key, key_type, (*place, key)): converted(
                it, wanted.value_at(key), (*place, key)
            )
            for key, it in value.items()
        }
    if wanted.kind == "choice" and cls is None and not is_among(value, wanted.choices):
        raise Misfit({place: f"must be one of {listing(wanted.choices)}"})
    if cls is None or isinstance(value, wanted.classes):
        return value
    try:
        return TypeAdapter(cls).validate_python(respelled(value, wanted), by_name=True)
    except ValidationError as error:
        reasons = ((it["loc"], it["msg"].removeprefix("Value error, ")) for it in error.errors())
        raise Misfit({(*place, *at): f"is refused: {why}" for at, why in reasons}) from None
    except PydanticUserError:  # pydantic does not know how to make one.
        return value
    except Exception as error:  # pydantic catches only a validator's ValueError.
        raise Misfit({place: f"is refused: {type(error).__name__}: {error}"}) from None


def _as_collection(value: Any, wanted: InputType, place: Place, cls: Any) -> Any:
    if not isinstance(value, list):
        raise Misfit({place: "must be a list"})
    items = [converted(it, wanted.item_at(at), (*place, at)) for at, it in enumerate(value)]
    try:
        if hasattr(cls, "_fields"):
            return cls(*items)
        if wanted.kind == "tuple":
            return tuple(items)
        return cls(items) if cls in (tuple, set, frozenset, deque) else items
    except TypeError as error:
        raise Misfit({place: f"cannot be made a {wanted.name}: {error}"}) from None
