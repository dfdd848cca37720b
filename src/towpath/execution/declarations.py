"""Finding, among the effects that a program has declared, the one that made a recorded call.

The journal knows an effect by its name. That is enough unless the program has *namesakes*, as when
one factory makes an effect for each region. So a call also records how its effect could be told
from those at the time, and is matched only by evidence that was good then:

1. It had no rival. Either it had no namesake, or it was the only one that the flow could reach,
   which is so where a function builds a flow with effects of its own each time that it is called.
2. It is the very same object, in the same process.
3. Its fingerprint, which covers where it is defined and the plain values that are bound in it, told
   it from each rival. That counts only if those differed in nothing that a fingerprint cannot see.

With no such evidence the effect is not found, and its run needs attention.
"""

from __future__ import annotations

import gc
import os
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from enum import Enum
from functools import partial
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakSet

from towpath.core.book_events import EffectStarted
from towpath.core.digests import digest
from towpath.core.errors import Fatal
from towpath.core.plan import Plan
from towpath.execution.task_config import current_attempt
from towpath.journal.codec.module_names import modules_also_called

if TYPE_CHECKING:
    from towpath.execution.effects import Effect

_MOST_OBJECTS_SEARCHED = 100_000

_declared: dict[str, WeakSet[Effect[..., Any]]] = {}


class Identity(NamedTuple):
    """What a call records of its effect, besides the name. These are fields of `EffectStarted`."""

    instance: str
    fingerprint: str
    is_sole: bool


class Declaration:
    """What may tell an effect from its namesakes."""

    def __init__(self, effect: Effect[..., Any], functions: Iterable[object]) -> None:
        self.instance = os.urandom(6).hex()
        self.is_made_by_a_task = current_attempt.get() is not None
        self._place = _module_name(effect._module), getattr(effect, "__qualname__", "")
        bound = [pair for function in functions for pair in _bound_in(function)]
        self.unseen = [id(value) for _, value in bound if not _is_plain(value)]
        plain = sorted({f"{name}={value!r}" for name, value in bound if _is_plain(value)})
        self.fingerprint = digest(ascii((self._place, plain)).encode(), 8).hex()

    def is_told_from(self, rival: Declaration) -> bool:
        is_comparable = rival._place != self._place or rival.unseen == self.unseen
        return is_comparable and rival.fingerprint != self.fingerprint


class RunEffects:
    """The effects behind one run's calls, which are looked for once while a process has the run."""

    def __init__(self) -> None:
        self.called: dict[str, Effect[..., Any]] = {}  # In this process, by key.
        self._found: dict[object, Effect[..., Any] | str] = {}
        self._identities: dict[Effect[..., Any], Identity] = {}

    def behind(self, intent: EffectStarted, plan: Plan) -> Effect[..., Any]:
        """Return the effect that made this call, or raise `Fatal` if that cannot be known."""
        if (effect := self.called.get(intent.key)) is not None:
            return effect
        which = intent.name, intent.module, intent.instance, intent.fingerprint, intent.is_sole
        if which not in self._found:
            try:
                self._found[which] = declared_effect(intent, plan)
            except Fatal as refusal:
                self._found[which] = str(refusal)
        if isinstance(found := self._found[which], str):
            raise Fatal(found)
        return found

    def identity(self, effect: Effect[..., Any], plan: Plan) -> Identity:
        if effect not in self._identities:
            self._identities[effect] = _identity(effect, plan)
        return self._identities[effect]


def declare(effect: Effect[..., Any]) -> None:
    """Enter the effect among those of its name, for as long as the program keeps it."""
    _declared.setdefault(effect.name, WeakSet()).add(effect)


def declared_effect(intent: EffectStarted, plan: Plan) -> Effect[..., Any]:
    """Return the effect that made this call in a run of this plan, or raise `Fatal` if unsure.

    The journal only picks among the effects that the program has declared by itself.
    """
    found = _find(intent, plan)
    if found is None and len(_declared.get(intent.name, ())) > 1:
        gc.collect()  # Its rivals may be garbage.
        found = _find(intent, plan)
    if found is not None:
        return found
    if not _declared.get(intent.name):
        raise Fatal(
            f"This program declares no effect {intent.name!r}. Declare it where it is imported "
            f"with the flow. If it was renamed, give it name={intent.name!r}."
        )
    way_out = "settle this call by hand, and resolve it"
    if intent.is_sole or intent.fingerprint:
        way_out = f"keep name={intent.name!r} for the one that this run used"
    raise Fatal(
        f"There are or were several effects called {intent.name!r}, and it cannot be told which "
        f"one this run used. Give each its own name=..., such as name='{intent.name}_eu', and "
        f"{way_out}."
    )


def _identity(effect: Effect[..., Any], plan: Plan) -> Identity:
    own = effect._declaration
    if own.is_made_by_a_task:  # Another run's task may make a rival at any time.
        return Identity(own.instance, "" if own.unseen else own.fingerprint, False)
    namesakes = list(_declared.get(effect.name, ()))
    if len(namesakes) > 1 and effect in (reached := _reached_from(plan, namesakes)):
        namesakes = reached
    rivals = [it._declaration for it in namesakes if it is not effect]
    is_told_apart = all(map(own.is_told_from, rivals))
    return Identity(own.instance, own.fingerprint if is_told_apart else "", not rivals)


def _find(intent: EffectStarted, plan: Plan) -> Effect[..., Any] | None:
    namesakes = list(_declared.get(intent.name, ()))
    likely = (_reached_from(plan, namesakes) if len(namesakes) > 1 else []) or namesakes
    is_of_format_3 = not intent.instance  # It has recorded only its module.
    modules = [intent.module, *(it.__name__ for it in modules_also_called(intent.module))]
    choices = (
        likely if intent.is_sole else [],
        [it for it in namesakes if it._declaration.instance == intent.instance],
        [it for it in likely if it._declaration.fingerprint == intent.fingerprint],
        [it for it in namesakes if it._declaration.fingerprint == intent.fingerprint],
        [it for it in likely if is_of_format_3 and it._module in modules],
    )
    return next((choice[0] for choice in choices if len(choice) == 1), None)


def _reached_from(plan: Plan, wanted: list[Effect[..., Any]]) -> list[Effect[..., Any]]:
    """Return those that the flow's code refers to, or all if there is too much to look through."""
    effects = set(map(id, wanted))
    pending: list[object] = [plan]
    seen: set[int] = set()
    for value in pending:
        if len(pending) > _MOST_OBJECTS_SEARCHED:
            return [*wanted]
        if id(value) in seen or isinstance(value, types.ModuleType | type):
            continue
        seen.add(id(value))
        if isinstance(value, types.FunctionType):
            is_own = (value.__module__ or "").startswith("towpath.")
            used = () if is_own else map(value.__globals__.get, _names_in(value.__code__))
            pending += [*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__, *used]
        elif id(value) not in effects:
            pending += filter(gc.is_tracked, gc.get_referents(value))
    return [it for it in wanted if id(it) in seen]


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names_in(inner)


def _bound_in(function: Callable[..., Any] | object) -> Iterator[tuple[object, object]]:
    """Yield the values that a callable carries with it, each after its name or position."""
    if isinstance(function, partial):
        yield from (*enumerate(function.args), *function.keywords.items())
        yield from _bound_in(function.func)
    elif isinstance(function, types.FunctionType):
        yield from enumerate(function.__defaults__ or ())
        yield from (function.__kwdefaults__ or {}).items()
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            value: object = cell
            with suppress(ValueError):  # It is yet to be assigned.
                value = cell.cell_contents
            yield name, value
    elif function is not None:
        yield "self", getattr(function, "__self__", function)


def _is_plain(value: object) -> bool:
    """Return whether the value cannot change, and has the same `repr` in every process."""
    if type(value) is tuple:
        return all(map(_is_plain, value))
    is_atom = type(value) in (str, bytes, int, float, bool, type(None))
    return is_atom or isinstance(value, Enum | PurePath)


def _module_name(name: str) -> str:
    """Return the name that a module has when it is imported, even if it is run as a script."""
    if name != "__main__":
        return name
    main = sys.modules[name]
    spec = getattr(main, "__spec__", None)
    return str(spec.name) if spec else PurePath(getattr(main, "__file__", name)).stem
