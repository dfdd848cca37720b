"""Names for users' classes, and the way back from a name, which imports none of their code.

A class that its module holds is called `module:qualname`. A local class, which its module does not
hold, may have siblings of that name, since each call of a function makes its classes anew. It is
called `module:qualname#fingerprint#token`. The token is random, and leads the process that stored
the value to the very class. Any other process takes its one class with that fingerprint, or none.
"""

import gc
import os
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from towpath.core.superstep.commands import Several, Timed, WithWrites
from towpath.journal.codec.fingerprints import fingerprint_of
from towpath.journal.codec.form import Unavailable
from towpath.journal.codec.libraries import forms_of_library
from towpath.journal.codec.module_names import modules_also_called
from towpath.journal.codec.own_classes import find_own_class, name_of_own_class

T = TypeVar("T")


class Conversion(NamedTuple):
    """The two functions that were given to `register_type` for a class."""

    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


conversions: dict[type, Conversion] = {}
_names: dict[type, str] = {}
_classes: dict[str, type] = {}
_registered_without_name: dict[str, list[type]] = {}
_local: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_local_names: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
# A class that a task made has no other owner. A worker on a database must not pile them up.
_held_for_memory: set[type] = set()
_held_lately: deque[type] = deque(maxlen=1024)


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
    if name:
        _names[cls], _classes[name] = name, cls
    else:
        _names.pop(cls, None)
        _registered_without_name.setdefault(_own_name(cls), []).append(cls)
    return cls


def name_of(cls: type) -> str:
    """Return the name under which a class that is not local is stored."""
    return _names.get(cls) or _own_name(cls)


def is_registered(cls: type) -> bool:
    """Return whether the class has been given to `register_type`."""
    return cls in _names or cls in _registered_without_name.get(_own_name(cls), ())


def can_be_found_again(cls: type) -> bool:
    """Return whether a process that imports the class's module will find it by its name."""
    name = _own_name(cls)
    if cls in _names or find_in_modules(name) is cls:
        return True
    return "<locals>" not in name and set(_registered_without_name.get(name, ())) == {cls}


def name_in_module(member: Any) -> str | None:
    """Return the name of a type variable or an alias, if it is at the top level of its module."""
    name = _full_name(member.__module__, member.__name__)
    return name if find_in_modules(name) is member else None


def remember(cls: type) -> str:
    """Return the name of a local class, by which this process finds it for as long as it exists."""
    if (name := _local_names.get(cls)) is None:
        digest, is_complete = fingerprint_of(cls)
        token = os.urandom(6).hex()
        if not is_complete and _has_twin(cls, digest):
            digest = token  # No other process could tell which of the two this is.
        name = _local_names.setdefault(cls, f"{_own_name(cls)}#{digest}#{token}")
        _local[name] = cls
    return name


def hold(cls: type, *, for_good: bool) -> None:
    """Keep a local class from being collected, so that its stored values can be read."""
    if for_good:
        _held_for_memory.add(cls)
    elif cls not in _held_lately:
        _held_lately.append(cls)


def remembered(name: str) -> type | None:
    """Return the class that this very process gave the name to, if that class still exists."""
    return _local.get(name)


def find_class(name: str, is_of_kind: Callable[[type], bool], value: Any) -> Any:
    """Return the class that a stored name stands for. `value` is what to show in its absence."""
    own_name, is_local, _ = name.partition("#")
    lasting_name = name.rpartition("#")[0] if name.count("#") == 2 else name
    cls: object = _classes.get(name) or _classes.get(lasting_name)
    if is_local:
        cls = _local.get(name) or cls or _classes.get(own_name)
    elif cls is None:
        cls = _find_by_own_name(name, value)
    if isinstance(cls, type) and is_of_kind(cls):
        return cls
    register = f"call register_type(..., name={lasting_name!r})"
    if not is_local:
        raise Unavailable(name, value, f"Import the module that defines it, or {register}.")
    fix = (
        "It was defined inside a function, and this process has either no class with the same "
        f"fields and values or more than one. Define it at the top level, and {register}."
    )
    raise Unavailable(own_name, value, fix, name)


def _find_by_own_name(name: str, value: Any) -> object:
    found, registered = find_in_modules(name), _registered_without_name.get(name, [])
    if found is None and name.startswith("pydantic.") and "pydantic" in sys.modules:
        forms_of_library(name)  # pydantic imports its own parts on use, and its forms use them.
        found = find_in_modules(name)
    if not registered or any(it is found for it in registered):
        return found
    if len(set(registered)) > 1 and len({fingerprint_of(it) for it in registered}) > 1:
        fix = f"Several are registered, so give its own register_type(..., name={name!r})."
        raise Unavailable(name, value, fix)
    return registered[-1]


def find_local_class(name: str, fits: Callable[[Any], bool] | None = None) -> type | None:
    """Return the class that `remember` gave this name to in another process.

    A process that runs the same program has made the same class, though no module holds it. So
    all classes are searched for the name and the fingerprint, and one is taken only if there is no
    other. `fits` is a test to use in the fingerprint's place.
    """
    own_name, digest, *_ = *name.split("#"), ""
    fits = fits or (lambda cls: fingerprint_of(cls).digest == digest)
    if (known := _classes.get(own_name)) is not None and fits(known):
        return known
    registered = [it for it in _registered_without_name.get(own_name, ()) if fits(it)]
    if registered and fingerprint_of(registered[-1]).is_complete:
        registered = registered[-1:]  # Registering the same definition again replaces the first.
    found = list(set(registered)) or _classes_called(own_name, fits)
    if len(found) != 1:
        return None
    _local[name] = found[0]
    return found[0]


def _has_twin(cls: type, digest: str) -> bool:
    """Return whether another class in this process has the same name and fingerprint."""
    name = _own_name(cls)
    if any(_local_names.get(it, "").startswith(f"{name}#{digest}#") for it in _namesakes(name)):
        return True
    return len(_classes_called(name, lambda it: fingerprint_of(it).digest == digest)) > 1


def _classes_called(name: str, fits: Callable[[Any], bool]) -> list[type]:
    references = [weakref.ref(it) for it in _namesakes(name) if fits(it)]
    if len(references) > 1:
        # `dataclass(slots=True)` and attrs replace a class, and leave the first one as garbage.
        gc.collect()
    return [it for reference in references if (it := reference()) is not None]


def _namesakes(name: str) -> Iterator[type]:
    """Yield every class in the process that has this name."""
    qualname, in_module = name.partition(":")[2], find_in_modules(name)
    for cls in _all_classes():
        if cls.__qualname__ == qualname and (cls is in_module or _own_name(cls) == name):
            yield cls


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
    return name_of_own_class(cls) or _full_name(cls.__module__, cls.__qualname__)


def _full_name(module: str, qualname: str) -> str:
    return f"{_script_name() if module == '__main__' else module}:{qualname}"


def _script_name() -> str:
    """Return the name by which the main script is imported, as by `towpath resume`."""
    main = vars(sys.modules["__main__"])
    if main.get("__spec__") is not None:
        return str(main["__spec__"].name)
    return str(os.path.splitext(os.path.basename(main.get("__file__", "__main__")))[0])


def find_in_modules(name: str) -> object:
    """Return what a `module:qualname` stands for among the loaded modules, or None."""
    if (own := find_own_class(name)) is not None:
        return own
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


# These are private, so unlike the classes in `own_classes.py` they may also be renamed.
register_type(Several, name="towpath:Several")
register_type(Timed, name="towpath:Timed")
register_type(WithWrites, name="towpath:WithWrites")
