"""The callable of a node or a router: what its annotations say, and what is filled in for it.

An *action* is whatever the user gave: a function, a flow, a LangChain runnable or a dict of those.
"""

import inspect
import re
import typing
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from inspect import Parameter
from types import CellType, UnionType
from typing import Any, Literal, NamedTuple, get_args, get_origin

from towpath.common.callables import is_async, parameters, signature, without_partials
from towpath.common.imports import if_imported
from towpath.compat.config import task_config, task_runtime
from towpath.core.superstep.commands import Command
from towpath.flow import Flow
from towpath.graph.nodes.base import BuiltInNode
from towpath.graph.state.schema import fields_of
from towpath.runtime.inputs.type_hints import evaluated, is_unknown, unknown_name_in
from towpath.runtime.tasks.attempt import Attempt, running_attempt
from towpath.store.base import BaseStore


class Calls(NamedTuple):
    """An action as a sync or an async function of the state alone. A runnable has both."""

    sync: Callable[[Any], Any] | None
    awaited: Callable[[Any], Any] | None

    def best(self, is_async: bool) -> Any:
        """Return the function of the wanted kind, or the other one if there is none."""
        return (self.awaited if is_async else self.sync) or self.sync or self.awaited


_INJECTED = ("config", "runtime", "writer", "store", "previous")
# If one of these parameters is annotated, it is filled in only if the annotation matches.
_ANNOTATED_AS = {
    "config": r"\bRunnableConfig\b",
    "writer": r"\bStreamWriter\b|Callable\[\[(typing\.)?Any\], None",
    "store": r"\b(Base|InMemory|(Async)?(Sqlite|Postgres))Store\b",
}
# These annotations count too, unless the parameter has a default other than None.
_LOOSELY = {"config": r"^(?!(typing\.)?[dD]ict).*\b(Mapping|Any)\b", "writer": r"\bCallable\b"}

_EMPTY_CELL = CellType()


def calls_of(action: Any) -> Calls:
    """Return the functions that call an action, and fill in what it asks for beside the state."""
    if isinstance(action, BuiltInNode):
        return Calls(action, action._acall)
    if isinstance(action, dict) or _is_generator(action):
        from langchain_core.runnables import RunnableLambda, RunnableParallel

        action = RunnableParallel(action) if isinstance(action, dict) else RunnableLambda(action)
    if is_runnable(action):
        if (bare := bare_calls(action)) is not None:
            return bare
        return Calls(
            lambda state: action.invoke(state, task_config(running_attempt("A node"))),
            lambda state: action.ainvoke(state, task_config(running_attempt("A node"))),
        )
    call = with_injection(action)
    return Calls(None, call) if is_async(action) else Calls(call, None)


def bare_calls(action: Any) -> Calls | None:
    """Return the functions inside a runnable that only calls them, unseen by callbacks."""
    return action._bare_calls() if hasattr(type(action), "_bare_calls") else None


def injected_parameters(function: Any) -> list[Parameter]:
    """Return the parameters after the first that are filled in, such as `config` and `runtime`."""
    return list(filter(_is_injected, (parameters(function) or [])[1:]))


def is_runnable(action: Any) -> bool:
    """Return whether this is a LangChain runnable, without importing LangChain."""
    return isinstance(action, if_imported("langchain_core.runnables.base", "Runnable") or ())


def name_of(action: Any) -> str:
    if isinstance(action, Flow) or is_runnable(action):
        return str(action.name if isinstance(action, Flow) else action.get_name())
    return str(getattr(action, "__name__", type(action).__name__))


def with_injection(function: Callable[..., Any], after: int = 1) -> Callable[..., Any]:
    """Wrap a function so that parameters such as `config` and `runtime` are filled in.

    The function itself is returned if it asks for nothing but its first `after` arguments.
    """
    rest = (parameters(function) or [])[after:]
    wanted, errors = list(filter(_is_injected, rest)), list(filter(_takes_error, rest))
    if not wanted and not errors:
        return function
    from towpath.runtime.tasks.api import error_of, previous_of, writer_of

    sources: dict[str, Callable[[Attempt], Any]] = {
        "config": task_config,
        "runtime": task_runtime,
        "writer": writer_of,
        "store": lambda attempt: attempt.flow.options.store,
        "previous": previous_of,
    }

    def call(*args: Any, **kwargs: Any) -> Any:
        attempt = running_attempt("A node")
        for parameter in wanted:
            if parameter.name not in kwargs:
                value = sources[parameter.name](attempt)
                if value is not None or parameter.default is Parameter.empty:
                    kwargs[parameter.name] = value
        for parameter in errors:
            kwargs.setdefault(parameter.name, error_of(attempt))
        return function(*args, **kwargs)

    return call


def state_annotation(action: Any) -> Any:
    """Return the schema that the action's first parameter is annotated with, or None."""
    first = next(iter(parameters(action) or ()), None) if _is_function(action) else None
    hint = None if first is None else _evaluated(first.annotation, action)
    try:
        return hint if isinstance(hint, type) and fields_of(hint) else None
    except NameError:
        return None


def literal_results(action: Any) -> list[Any] | None:
    """Return the values in a return annotation of `Literal[...]`, or None if it has none."""
    hint = _return_annotation(action)
    return list(get_args(hint)) if get_origin(hint) is Literal else None


def literal_gotos(action: Any) -> list[Any]:
    """Return the nodes in a return annotation of `Command[Literal[...]]`."""
    commands = (it for it in _options(_return_annotation(action)) if get_origin(it) is Command)
    literals = (it for command in commands for it in _options(get_args(command)[0]))
    return [name for it in literals if get_origin(it) is Literal for name in get_args(it)]


def flow_used_by(action: Any) -> Flow | None:
    """Return the flow that the action is, or the first that its own code refers to by name."""
    pending, seen = [action], set()
    while pending:
        candidate = pending.pop(0)
        if isinstance(candidate, Flow):
            return candidate
        if id(candidate) not in seen:
            seen.add(id(candidate))
            pending += _parts(candidate, is_own=candidate is action)
    return None


def _parts(value: Any, is_own: bool) -> Iterator[Any]:
    """Yield the parts of a runnable and, for the action's own function, the flows that it names."""
    if is_runnable(value):
        yield from getattr(value, "steps", ())
        for name in ("flow", "bound", "runnable", "func", "afunc"):
            if (part := getattr(value, name, None)) is not None:
                yield from [part] if is_runnable(part) or name == "flow" else _parts(part, True)
    elif is_own and inspect.isfunction(function := function_in(value)):
        names = function.__code__.co_names
        cells = [cell.cell_contents for cell in function.__closure__ or () if cell != _EMPTY_CELL]
        owner = getattr(value, "__self__", value)
        yield from (it for it in cells if isinstance(it, Flow))
        for members in (function.__globals__, getattr(owner, "__dict__", {})):
            yield from (members[name] for name in names if isinstance(members.get(name), Flow))


def _is_injected(parameter: Parameter) -> bool:
    """Return whether the parameter's name and annotation ask for it to be filled in."""
    by_keyword = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
    if parameter.name not in _INJECTED or parameter.kind not in by_keyword:
        return False
    if parameter.annotation is Parameter.empty or parameter.name not in _ANNOTATED_AS:
        return True
    name, annotation = parameter.name, str(parameter.annotation)
    if re.search(_ANNOTATED_AS[name], annotation):
        return True
    if parameter.default is not Parameter.empty and parameter.default is not None:
        return False
    if name == "store":
        kinds = (parameter.annotation, *get_args(parameter.annotation))
        return any(isinstance(it, type) and issubclass(it, BaseStore) for it in kinds)
    if name in _LOOSELY and re.search(_LOOSELY[name], annotation):
        return True
    if name == "config":
        warnings.warn(
            "The 'config' parameter should be typed as 'RunnableConfig' or 'RunnableConfig | None'"
            f", not '{annotation}', so it is not filled in. Change or remove the annotation.",
            UserWarning,
            stacklevel=6,
        )
    return False


def _takes_error(parameter: Parameter) -> bool:
    """Return whether this is the parameter in which an error handler wants its `NodeError`."""
    is_bare = parameter.annotation is Parameter.empty and parameter.default is Parameter.empty
    return parameter.kind in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY) and (
        bool(re.search(r"\bNodeError\b", str(parameter.annotation)))
        or (is_bare and parameter.name == "error")
    )


def _is_generator(action: Any) -> bool:
    return inspect.isgeneratorfunction(action) or inspect.isasyncgenfunction(action)


def _is_function(action: Any) -> bool:
    return callable(action) and not isinstance(action, type | partial) and not is_runnable(action)


def function_in(action: Any) -> Any:
    """Return the function behind partials, decorators, a bound method or a callable object."""
    action = without_partials(action)
    if callable(action) and not inspect.isroutine(action):
        action = type(action).__call__
    return inspect.unwrap(getattr(action, "__func__", action))


def _return_annotation(action: Any) -> Any:
    if not _is_function(action) or not inspect.isfunction(function := function_in(action)):
        return None
    return _evaluated(signature(function).return_annotation, action)


def _evaluated(annotation: Any, action: Any) -> Any:
    """Evaluate one annotation alone, so that a name that only type checkers see spoils no other."""
    if not isinstance(annotation, str) and unknown_name_in(annotation) is None:
        return None if annotation is Parameter.empty else annotation
    try:
        hint = evaluated(annotation, getattr(function_in(action), "__globals__", {}))
        return None if is_unknown(hint) else hint
    except (NameError, TypeError, AttributeError, SyntaxError):
        return None


def _options(hint: Any) -> tuple[Any, ...]:
    """Return the members of a union, or else the hint alone."""
    return get_args(hint) if get_origin(hint) in (typing.Union, UnionType) else (hint,)
