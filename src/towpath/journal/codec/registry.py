"""Names for users' classes, and the way back from a name, which imports nothing."""

import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

from towpath.core.commands import Command, Interrupt, Overwrite, Send, Several, Timed
from towpath.core.timeouts import TimeoutPolicy
from towpath.journal.codec.form import Unavailable

T = TypeVar("T")


class Conversion(NamedTuple):
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


conversions: dict[type, Conversion] = {}
_names: dict[type, str] = {}
_classes: dict[str, type] = {}
_written_here: WeakValueDictionary[str, type] = WeakValueDictionary()


def register_type(
    cls: type[T],
    encode: Callable[[T], Any] | None = None,
    decode: Callable[[Any], T] | None = None,
    *,
    name: str | None = None,
) -> type[T]:
    """Let the journal store instances of exactly this class. Call it in every process.

    `encode` gives any value that can be stored, and `decode` undoes it. Leave both out for a
    dataclass, enum, named tuple or pydantic model that merely cannot be found by its name.
    `name` is what the journal calls the class: fix it, and the class may move or be renamed.
    """
    if not isinstance(cls, type):
        raise TypeError(f"register_type takes a class, not {cls!r}.")
    if encode is not None and decode is not None:
        conversions[cls] = Conversion(encode, decode)
    elif encode is not None or decode is not None:
        raise TypeError("register_type takes both encode and decode, or neither.")
    _names[cls] = name or _own_name(cls)
    _classes[_names[cls]] = cls
    return cls


def name_of(cls: type) -> str:
    return _names.get(cls) or _own_name(cls)


def can_be_found_again(cls: type) -> bool:
    """Whether another process that runs the same program will find the class by its name."""
    return cls in _names or _in_modules(_own_name(cls)) is cls


def remember(cls: type) -> str:
    """A name by which this process, at least, finds a class that was defined inside a function."""
    name = f"{_own_name(cls)}#{id(cls):x}"  # Each call of that function makes another class.
    _written_here[name] = _written_here[_own_name(cls)] = cls
    return name


def find_class(name: str, is_of_kind: Callable[[type], bool], value: Any) -> Any:
    exact, name = name, name.partition("#")[0]
    known = _classes.get(exact) or (_written_here.get(exact) if exact != name else None)
    cls = known or _in_modules(name) or _written_here.get(name)
    if isinstance(cls, type) and is_of_kind(cls):
        return cls
    raise Unavailable(
        name,
        value,
        f"Import the module that defines it, or call register_type(..., name={name!r}).",
    )


def _own_name(cls: type) -> str:
    module = cls.__module__
    return f"{_script_name() if module == '__main__' else module}:{cls.__qualname__}"


def _script_name() -> str:
    """What the main script is called when it is imported, as `towpath resume` imports it."""
    main = vars(sys.modules["__main__"])
    if main.get("__spec__") is not None:
        return str(main["__spec__"].name)
    return str(os.path.splitext(os.path.basename(main.get("__file__", "__main__")))[0])


def _in_modules(name: str) -> object:
    module, _, qualname = name.partition(":")
    found: object = sys.modules.get(module)
    if module == _script_name():
        found = sys.modules["__main__"]
    for part in qualname.split("."):
        # Not getattr: a module's own __getattr__ may import, or run anything.
        found = vars(found).get(part) if isinstance(found, type | type(sys)) else None
    return found


# So that their modules may move.
for _own in (Command, Interrupt, Overwrite, Send, Several, Timed, TimeoutPolicy):
    register_type(_own, name=f"towpath:{_own.__name__}")
