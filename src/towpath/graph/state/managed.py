"""State keys whose values the engine supplies. They are neither written nor stored."""

from collections.abc import Callable
from typing import Annotated, NamedTuple


class Managed(NamedTuple):
    of_steps_left: Callable[[int], object]


RemainingSteps = Annotated[int, Managed(int)]
IsLastStep = Annotated[bool, Managed(lambda left: left == 1)]
