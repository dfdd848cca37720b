"""The form for exceptions, which keeps their arguments and attributes and not their tracebacks."""

from types import BuiltinFunctionType
from typing import Any

from towpath.journal.codec.attributes import attribute_reader, set_attributes
from towpath.journal.codec.form import Form, Unstorable
from towpath.journal.codec.registry import can_be_found_again, find_class, is_registered, name_of


def is_exception(cls: type) -> bool:
    """Return whether it is an exception with no state beyond its arguments and attributes."""
    return issubclass(cls, BaseException) and _allocator(cls).__module__ == "builtins"


def exception_form(cls: type, name: str) -> Form:
    """Return the form for a class of exceptions that is stored under this name."""
    left_out = ["__suppress_context__"]
    if issubclass(cls, AttributeError):
        left_out.append("obj")  # Whatever object lacked the attribute.
    if issubclass(cls, BaseExceptionGroup):
        left_out += ["message", "exceptions"]
    read = attribute_reader(cls, managed=tuple(left_out))
    built_in = {key for base in cls.__mro__ if base.__module__ == "builtins" for key in vars(base)}

    def split(error: Any) -> tuple[Any, ...]:
        # A built-in field that was never set reads as None, and prints differently once it is set.
        attributes = {
            key: it for key, it in read(error).items() if it is not None or key not in built_in
        }
        return name, _arguments_of(error), attributes

    return Form("exception", split, join_exception, opaque=True)


def join_exception(name: str, args: tuple[Any, ...], attributes: dict[str, Any]) -> Any:
    """Rebuild an exception without calling its `__init__`."""
    cls = find_class(name, is_exception, args)
    error = _allocator(cls).__new__(cls, *args)
    error.args = error.args or args
    set_attributes(error, attributes)
    return error


def _split_class(cls: type) -> tuple[str]:
    if not (is_exception(cls) and (can_be_found_again(cls) or is_registered(cls))):
        raise Unstorable(cls, "a class is code, so store its name")
    return (name_of(cls),)


# The errors of `decimal` have classes of error as their arguments.
ERROR_CLASS = Form("error_class", _split_class, lambda name: find_class(name, is_exception, name))


def _allocator(cls: type) -> Any:
    """Return the nearest class whose `__new__` is written in C."""
    return next(
        it for it in cls.__mro__ if isinstance(vars(it).get("__new__"), BuiltinFunctionType)
    )


def _arguments_of(error: BaseException) -> tuple[Any, ...]:
    if isinstance(error, BaseExceptionGroup):
        return error.message, list(error.exceptions)
    return error.args
