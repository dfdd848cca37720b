"""Names for users' classes, and the way back from a name, which imports nothing."""

import gc
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from towpath.core.commands import Command, Interrupt, Overwrite, Send, Several, Timed
from towpath.core.timeouts import TimeoutPolicy
from towpath.journal.codec.form import Unavailable
from towpath.journal.codec.libraries import forms_of_library
from towpath.journal.codec.module_names import modules_also_called

T = TypeVar("T")


class Conversion(NamedTuple):
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


conversions: dict[type, Conversion] = {}
_names: dict[type, str] = {}
_classes: dict[str, type] = {}
_local: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_latest_local: dict[str, type] = {}  # Held, since a class that a task made may have no other owner.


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


def is_registered(cls: type) -> bool:
    return cls in _names


def can_be_found_again(cls: type) -> bool:
    """Return whether a process that imports the class's module will find it by its name."""
    return is_registered(cls) or find_in_modules(_own_name(cls)) is cls


def name_in_module(member: Any) -> str | None:
    """Return the name of a type variable or an alias, if it is at the top level of its module."""
    name = _full_name(member.__module__, member.__name__)
    return name if find_in_modules(name) is member else None


def remember(cls: type) -> str:
    """Return a name for a local class: one that its module does not hold under its own name."""
    name = f"{_own_name(cls)}#{id(cls):x}"  # Each call of a function makes its classes anew.
    _local[name] = _latest_local[_own_name(cls)] = cls
    return name


def find_class(name: str, is_of_kind: Callable[[type], bool], value: Any) -> Any:
    """Return the class that a stored name stands for. `value` is what to show in its absence."""
    exact, name = name, name.partition("#")[0]
    known = _classes.get(exact) or (exact != name and (_local.get(exact) or _classes.get(name)))
    cls = known or find_in_modules(name) or _latest_local.get(name)
    if cls is None and name.startswith("pydantic.") and "pydantic" in sys.modules:
        forms_of_library(name)  # pydantic imports its own parts on use, and its forms use them.
        cls = find_in_modules(name)
    if isinstance(cls, type) and is_of_kind(cls):
        return cls
    if exact == name:
        fix = f"Import the module that defines it, or call register_type(..., name={name!r})."
        raise Unavailable(name, value, fix)
    fix = (
        "It was defined inside a function, which this process has called either never or more "
        f"than once. Define it at the top level, and call register_type(..., name={name!r})."
    )
    raise Unavailable(name, value, fix, exact)


def remembered(name: str) -> type | None:
    """Return the class that this very process gave the name to, if that class still exists."""
    return _local.get(name)


def find_local_class(name: str, fits: Callable[[Any], bool] = lambda cls: True) -> type | None:
    """Return the class that `remember` gave this name to in another process.

    A process that runs the same program has made the same class, though no module holds it. So
    all classes are searched for the name, and one is taken only if there is no other.
    """
    own_name = name.partition("#")[0]
    if (known := _classes.get(own_name)) is not None and fits(known):
        return known
    qualname = own_name.partition(":")[2]
    namesakes = [it for it in _all_classes() if it.__qualname__ == qualname]
    if len(namesakes) > 1:
        # `dataclass(slots=True)` and attrs replace a class, and leave the first one as garbage.
        references = [weakref.ref(it) for it in namesakes]
        del namesakes
        gc.collect()
        namesakes = [it for reference in references if (it := reference()) is not None]
    found = [it for it in namesakes if _own_name(it) == own_name and fits(it)]
    if len(found) != 1:
        return None
    _local[name] = found[0]
    return found[0]


def _all_classes() -> Iterator[type]:
    pending: list[type] = [object]
    seen = set()
    while pending:
        children: list[type] = type.__subclasses__(pending.pop())
        for cls in children:
            if id(cls) not in seen:
                seen.add(id(cls))
                pending.append(cls)
                yield cls


def _own_name(cls: type) -> str:
    return _full_name(cls.__module__, cls.__qualname__)


def _full_name(module: str, qualname: str) -> str:
    return f"{_script_name() if module == '__main__' else module}:{qualname}"


def _script_name() -> str:
    """What the main script is called when it is imported, as `towpath resume` imports it."""
    main = vars(sys.modules["__main__"])
    if main.get("__spec__") is not None:
        return str(main["__spec__"].name)
    return str(os.path.splitext(os.path.basename(main.get("__file__", "__main__")))[0])


def find_in_modules(name: str) -> object:
    module, _, qualname = name.partition(":")
    found: object = sys.modules.get(module)
    if module == _script_name():
        found = sys.modules["__main__"]
    if (member := _member_of(found, qualname)) is not None:
        return member
    others = [_member_of(it, qualname) for it in modules_also_called(module)]
    members = {id(it): it for it in others if it is not None}
    return members.popitem()[1] if len(members) == 1 else None


def _member_of(found: object, qualname: str) -> object:
    for part in qualname.split("."):
        # Not getattr: a module's own __getattr__ may import, or run anything.
        found = vars(found).get(part) if isinstance(found, type | type(sys)) else None
    return found


# So that their modules may move.
for _own in (Command, Interrupt, Overwrite, Send, Several, Timed, TimeoutPolicy):
    register_type(_own, name=f"towpath:{_own.__name__}")
