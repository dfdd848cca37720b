"""How one kind of value is taken apart and put together again."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

EXTENSION_CODE = 1


class Form(NamedTuple):
    tag: str
    split: Callable[[Any], tuple[Any, ...]]
    join: Callable[..., Any]
    opaque: bool = False  # It can change in place without any of its parts changing.
    is_inherited: bool = False  # It is also for the subclasses that its own library makes.


class Fixed(NamedTuple):
    """Around a part that need not be watched itself, though what it holds must be."""

    part: list[Any] | dict[str, Any]


class Unstorable(Exception):
    """`culprit` is the value, perhaps deep inside the one being written, that has no exact form."""

    def __init__(self, culprit: object, why: str = "") -> None:
        super().__init__(why)
        self.culprit = culprit
        self.why = why


class Unavailable(Exception):
    """This process lacks the class, or the library, that a stored value needs.

    `local_name` is the stored name of a class that was defined in a function, and that a search
    of the process may yet find.
    """

    def __init__(self, type_name: str, value: Any, fix: str, local_name: str | None = None) -> None:
        super().__init__(type_name)
        self.type_name = type_name
        self.value = value
        self.fix = fix
        self.local_name = local_name


@dataclass(frozen=True, slots=True)
class InertRecord:
    """What a stored object reads as in a process that does not have its class."""

    type: str
    value: Any = field(hash=False)
