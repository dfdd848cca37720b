"""Annotations, read so that a name which is imported only for type checking is no error."""

import inspect
import sys
import typing
from typing import Any, get_args


class _Unknown(type):
    """The class of the placeholder for a missing name, which allows any value."""

    def __instancecheck__(cls, value: object) -> bool:
        return True

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return cls

    def __getitem__(cls, arguments: Any) -> Any:
        # With a function among its arguments, it may be `Annotated` with a reducer.
        if any(map(inspect.isroutine, arguments if type(arguments) is tuple else [arguments])):
            raise missing_name(cls.__name__)
        return cls

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        raise missing_name(cls.__name__)

    def __get_pydantic_core_schema__(cls, *_: Any) -> dict[str, str]:
        return {"type": "any"}


def written_annotations(owner: Any) -> dict[str, Any]:
    """Return a function's or a class's own annotations, without evaluating any that cannot be."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format, get_annotations

        return get_annotations(owner, format=Format.FORWARDREF)
    return inspect.get_annotations(owner)


def type_hints(owner: Any) -> dict[str, Any]:
    """Return `typing.get_type_hints` with its extras, and a placeholder for each missing name.

    A missing name of `typing` is taken from there. `unknown_name_in` finds the placeholders.
    """
    try:
        return typing.get_type_hints(owner, include_extras=True)
    except NameError:
        if not isinstance(owner, type):
            return _hints_of(owner, getattr(inspect.unwrap(owner), "__globals__", {}))
    hints: dict[str, Any] = {}
    for base in reversed(owner.__mro__):
        module = getattr(sys.modules.get(base.__module__), "__dict__", {})
        hints |= _hints_of(base, {**vars(base), **module})
    return hints


def evaluated(annotation: Any, names: dict[str, Any]) -> Any:
    """Return the type that one annotation stands for, with placeholders for missing names."""
    hint = _with_placeholders({"it": annotation}, names)["it"]
    return get_args(hint)[0] if typing.get_origin(hint) is typing.Annotated else hint


def unknown_name_in(hint: Any) -> str | None:
    """Return the first missing name that the hint has a placeholder for, at any depth."""
    if isinstance(hint, _Unknown):
        return hint.__name__
    if isinstance(hint, typing.ForwardRef):  # Python 3.14 leaves these, even as marks of Annotated.
        return hint.__forward_arg__
    return next(filter(None, map(unknown_name_in, get_args(hint))), None)


def is_unknown(hint: Any) -> bool:
    """Return whether the hint is the placeholder for a missing name."""
    return isinstance(hint, _Unknown)


def missing_name(name: str) -> NameError:
    """Return the error that Python itself raises for a name that is not defined."""
    return NameError(f"name {name!r} is not defined", name=name)


def _hints_of(owner: Any, names: dict[str, Any]) -> dict[str, Any]:
    variables = {it.__name__: it for it in getattr(owner, "__type_params__", ())}
    return _with_placeholders(written_annotations(owner), names | variables)


def _with_placeholders(annotations: dict[str, Any], names: dict[str, Any]) -> dict[str, Any]:
    owner = type("Owner", (), {"__annotations__": annotations})
    placeholders: dict[str, Any] = {}
    while True:
        try:
            return typing.get_type_hints(owner, names, placeholders, include_extras=True)
        except NameError as error:
            if (name := error.name) is None or name in placeholders:
                raise
            placeholders[name] = (
                vars(typing)[name] if name in typing.__all__ else _Unknown(name, (), {})
            )
