"""A run's input as a person gives it, where a path or a number may come as text."""

from typing import Any

from towpath.core.errors import InvalidInputError
from towpath.core.names import did_you_mean, listing
from towpath.core.plan import Plan

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def typed_input(plan: Plan, values: dict[str, Any]) -> dict[str, Any]:
    if getattr(plan, "sole_key", None) is not None:  # It takes one value, and has no keys to check.
        return values
    for key, value in values.items():
        # A graph would drop an unknown key, and here that is always a slip of the hand.
        if key not in plan.inputs:
            raise InvalidInputError(
                f"{plan.name!r} has no input {key!r}.{did_you_mean(key, plan.inputs)} "
                f"It takes {listing(plan.inputs) or 'no input'}."
            )
        if isinstance(value, str):
            values[key] = from_text(key, value, plan.inputs[key].scalar_type)
        elif isinstance(value, list | dict) and (kind := plan.inputs[key].scalar_type):
            raise InvalidInputError(
                f"The input {key!r} must be one {kind.__name__}, not a {type(value).__name__}."
            )
    plan.check_input(values)
    return values


def from_text(key: str, text: str, kind: type | None) -> Any:
    """As text, "False" would be true and "3" * 2 would be "33"."""
    try:
        return _BOOLEANS[text.strip().lower()] if kind is bool else (kind or str)(text)
    except (KeyError, ValueError):
        wanted = (
            "true or false" if kind is bool else "a whole number" if kind is int else "a number"
        )
        raise InvalidInputError(f"The input {key!r} must be {wanted}, not {text!r:.80}.") from None
