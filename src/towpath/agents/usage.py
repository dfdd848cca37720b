"""What a model call has used, and charging that to the run's budget."""

from dataclasses import dataclass
from typing import NamedTuple

from towpath.core.errors import InvalidFlowError
from towpath.core.policies.budget import check_cost
from towpath.runtime.tasks.api import runtime_of
from towpath.runtime.tasks.attempt import Attempt
from towpath.system.diagnostics import warn


@dataclass(frozen=True, kw_only=True, slots=True)
class Price:
    """What a million tokens cost, in the unit of `Budget(cost=...)`."""

    input: float
    output: float

    def __post_init__(self) -> None:
        for name in ("input", "output"):
            object.__setattr__(self, name, check_cost(getattr(self, name), InvalidFlowError))


class Usage(NamedTuple):
    """How many tokens one call of a model has read and written."""

    input: int
    output: int
    cost: float | None = None  # It is None unless the provider has reported it.


def check_price(price: object) -> None:
    if not isinstance(price, Price | None):
        raise InvalidFlowError(f"price must be Price(input=..., output=...), not {price!r:.60}.")


def charge(attempt: Attempt, usage: Usage, price: Price | None) -> None:
    """Add the usage to the run's, and raise `BudgetExceededError` if the budget is now spent."""
    so_far, cost = attempt.flow.machine.usage, usage.cost
    if so_far is None:
        return
    if price is not None:
        cost = (usage.input * price.input + usage.output * price.output) / 1_000_000
    if cost is None and so_far.limits_cost:
        warn(
            "A model's calls do not count against Budget(cost=...), since it has no "
            "price=Price(...)."
        )
    runtime_of(attempt).spend(cost or 0.0, tokens=usage.input + usage.output)
