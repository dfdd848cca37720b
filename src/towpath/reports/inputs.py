"""A run's input as a person gives it, where a path or a number may come as text."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from towpath.core.channels import as_overwrite
from towpath.core.errors import InvalidInputError
from towpath.core.names import did_you_mean, listing
from towpath.core.plan import Plan
from towpath.core.step_plan import StepPlan

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_BOOLEANS |= {"1": True, "0": False}
_WANTED = {
    str: "text",
    Path: "text",
    bool: "true or false",
    int: "a whole number",
    float: "a number",
}


def typed_input(plan: Plan, values: dict[str, Any]) -> Any:
    is_bare = isinstance(plan, StepPlan) and plan.takes_bare_value
    if getattr(plan, "sole_key", None) is not None and not is_bare:  # It has no keys to check.
        return values
    for key, value in values.items():
        # A graph would drop an unknown key, and here that is always a slip of the hand.
        if key not in plan.inputs:
            raise InvalidInputError(
                f"{plan.name!r} has no input {key!r}.{did_you_mean(key, plan.inputs)} "
                f"It takes {listing(plan.inputs) or 'no input'}."
            )
        values[key] = typed(key, value, plan.inputs[key].scalar_type)
    if is_bare and not values:
        raise InvalidInputError(f"{plan.name!r} needs the input {listing(plan.inputs)}.")
    plan.check_input(input := plan.input_from(values))
    return input


def kinds_in(shape: Mapping[str, Any]) -> dict[str, type]:
    """Of a stored flow's inputs, as far as its annotations tell."""
    by_name = {kind.__name__: kind for kind in _WANTED}
    return {key: by_name[name] for key, name in shape["types"].items()}


def typed(key: str, value: Any, kind: type | None) -> Any:
    """As text, "False" would be true and "3" * 2 would be "33"."""
    if kind is None or value is None or as_overwrite(value) is not None:
        return value
    if not isinstance(value, str) and kind in (str, Path):
        raise _not_of_kind(key, value, kind)
    try:
        if kind is bool:
            return _BOOLEANS[str(value).strip().lower()]
        if isinstance(value, str):
            return kind(value)
        if type(value) not in (int, float) or (kind is int and value % 1):
            raise ValueError
        return int(value) if kind is int else value
    except (KeyError, ValueError):
        raise _not_of_kind(key, value, kind) from None


def _not_of_kind(key: str, value: Any, kind: type) -> InvalidInputError:
    return InvalidInputError(f"The input {key!r} must be {_WANTED[kind]}, not {value!r:.80}.")
