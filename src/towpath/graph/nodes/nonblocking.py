"""A proof that one call of a sync router cannot block, so that the event loop may make it.

A sync router after an async node belongs on a thread, since it may sleep, wait for a lock or run a
flow. But the hop costs about ten steps, and most routers are as plain as this one:

    lambda state: END if state["n"] >= limit else "a"

Timing a router proves nothing about its next call. The proof here has two halves instead.

1. The function's instructions are read once, and each must be on a short list. Every jump on the
   list goes forwards, so each instruction runs at most once. None of them imports, calls or looks
   up an attribute, except in `state.get("key")` and `len(state["key"])`. The state is only read by
   constant keys, and a variable is only given what has been read, so values cannot grow much.
2. A comparison, a sum or a test of truth still runs whatever code the class of its operand has.
   So before each call, everything that the function can reach is checked to be exactly None, a
   bool, an int, a float or a str: those keys' values, its globals, its closure and its defaults.
   A built-in container will do where only its length or truth is taken, which touches no item.

The listed instructions make only such values, or lists and tuples of them, so nothing but the
interpreter's own code runs. Another thread could rebind a global just after the check, so the call
is made on a copy of the function that holds the checked values. The state is a copy already.

Whatever is unknown, such as a new instruction or a new Python, fails the proof and gets a thread.
"""

import dis
import sys
from collections.abc import Callable, Iterator
from inspect import CO_VARARGS, CO_VARKEYWORDS
from types import CellType, CodeType, FunctionType
from typing import Any, cast

from towpath.core.values import NOTHING

_IS_KNOWN_PYTHON = sys.implementation.name == "cpython" and sys.version_info < (3, 15)

# Bytes are left out, because comparing them with text can issue a warning.
_SCALARS = frozenset({type(None), bool, int, float, str})
_SIZED = _SCALARS | {list, tuple, dict, set, frozenset}

_INSTRUCTIONS = {
    "nothing": "RESUME NOP NOT_TAKEN EXTENDED_ARG COPY_FREE_VARS PRECALL",
    "plain": """COMPARE_OP IS_OP UNARY_NEGATIVE BUILD_LIST BUILD_TUPLE LIST_EXTEND LOAD_DEREF COPY
        SWAP POP_TOP RETURN_VALUE RETURN_CONST JUMP_FORWARD JUMP_IF_TRUE_OR_POP
        JUMP_IF_FALSE_OR_POP""",
    "test": """TO_BOOL UNARY_NOT POP_JUMP_IF_TRUE POP_JUMP_IF_FALSE POP_JUMP_IF_NONE
        POP_JUMP_IF_NOT_NONE POP_JUMP_FORWARD_IF_TRUE POP_JUMP_FORWARD_IF_FALSE
        POP_JUMP_FORWARD_IF_NONE POP_JUMP_FORWARD_IF_NOT_NONE""",
    "constant": "LOAD_CONST LOAD_SMALL_INT",
    "global": "LOAD_GLOBAL",
    "load": "LOAD_FAST LOAD_FAST_CHECK LOAD_FAST_BORROW",
    "two loads": "LOAD_FAST_LOAD_FAST LOAD_FAST_BORROW_LOAD_FAST_BORROW",
    "store": "STORE_FAST",
    "store and load": "STORE_FAST_LOAD_FAST",
    "attribute": "LOAD_ATTR LOAD_METHOD",
    "subscript": "BINARY_SUBSCR",
    "operator": "BINARY_OP",
    "contains": "CONTAINS_OP",
    "call": "CALL",
}
"""The instructions that may occur, under their names in Python 3.11 to 3.14, by what they do."""

_KINDS = {name: kind for kind, names in _INSTRUCTIONS.items() for name in names.split()}
_OPERATORS = {"+": "plain", "-": "plain", "[]": "subscript"}  # `*`, `%` or `**` may take long.
_SAFE_ALONE = frozenset({"plain", "test", "constant", "global", "contains", "value", "size"})

_Token = tuple[str, Any]
"""What one or more instructions do, and the name, key, constant or count that they do it with."""

_PLAIN: _Token = ("plain", None)


class Proof:
    """What is left to check at each call of a function whose instructions are all on the list."""

    def __init__(self, function: FunctionType, code: CodeType, tokens: list[_Token]) -> None:
        self._function = function
        self._code = code
        self._builtins: dict[str, Any] = cast(Any, function).__builtins__
        self._globals = {name for kind, name in tokens if kind == "global"}
        self._calls_len = "len" in code.co_names
        self._types_by_key = {key: _SIZED for kind, key in tokens if kind == "size"}
        self._types_by_key |= {key: _SCALARS for kind, key in tokens if kind == "value"}

    def safe_copy(self, state: Any) -> Callable[[Any], Any] | None:
        """Return a copy of the function that cannot block on this state, or None if it might."""
        function = self._function
        if type(state) is not dict or function.__code__ is not self._code:
            return None
        for key, types in self._types_by_key.items():
            if type(state.get(key)) not in types:
                return None
        namespace, defaults, names, cells = function.__globals__, function.__defaults__, {}, []
        if self._calls_len and namespace.get("len", self._builtins.get("len")) is not len:
            return None
        if defaults and not _SCALARS.issuperset(map(type, defaults)):
            return None
        for name in self._globals:
            value = names[name] = namespace.get(name, NOTHING)
            if type(value) not in _SCALARS:
                return None
        for cell in function.__closure__ or ():
            try:
                value = cell.cell_contents
            except ValueError:  # The variable has no value yet.
                return None
            if type(value) not in _SCALARS:
                return None
            cells.append(CellType(value))
        return FunctionType(self._code, names, None, defaults, tuple(cells))


def proof_for(function: Any) -> Proof | None:
    """Read a router's instructions, and return None unless they are all on the list."""
    if not _IS_KNOWN_PYTHON or type(function) is not FunctionType:
        return None
    code = function.__code__
    has_odd_parameters = code.co_kwonlyargcount or code.co_flags & (CO_VARARGS | CO_VARKEYWORDS)
    if has_odd_parameters or not code.co_argcount or type(function.__globals__) is not dict:
        return None
    tokens: list[_Token] = []
    for token in _tokens(code):
        tokens = _folded([*tokens, token])
    is_safe = _SAFE_ALONE.issuperset(kind for kind, _ in tokens)
    return Proof(function, code, tokens) if is_safe else None


def _tokens(code: CodeType) -> Iterator[_Token]:
    """Yield what each instruction does, in terms that are the same for every version of Python."""
    state = code.co_varnames[0]

    def variable(kind: str, name: str) -> _Token:
        if kind == "load":
            return ("state", name) if name == state else _PLAIN
        return ("unknown" if name == state else "store", name)

    for instruction in dis.get_instructions(code):
        if instruction.is_jump_target:
            yield _PLAIN  # This keeps `_folded` from joining what a jump can come between.
        kind, argument = _KINDS.get(instruction.opname, "unknown"), instruction.argval
        if kind in ("load", "store"):
            yield variable(kind, argument)
        elif kind in ("two loads", "store and load"):
            yield from map(variable, ("load" if kind == "two loads" else "store", "load"), argument)
        elif kind == "operator":
            yield _OPERATORS.get(instruction.argrepr, "unknown"), None
        elif kind == "constant":
            items = argument if type(argument) in (tuple, frozenset) else [argument]
            yield kind if _SCALARS.issuperset(map(type, items)) else "unknown", argument
        elif (instruction.opname, argument) == ("BUILD_LIST", 0):
            yield "constant", ()
        elif (kind, argument) == ("global", "len"):
            yield "len", None
        elif kind != "nothing":
            yield kind, argument


def _folded(tokens: list[_Token]) -> list[_Token]:
    """Fold the last tokens into one, if they are safe together though not on their own.

    A "value" is a read of a key. A "size" is one of which only the length or the truth is taken.
    """
    match tokens:
        case (
            [*rest, ("state", _), ("constant", key), ("subscript", _)]
            | [*rest, ("state", _), ("attribute", "get"), ("constant", key), ("call", 1)]
            | [
                *rest,
                ("state", _),
                ("attribute", "get"),
                ("constant", key),
                ("constant", _),
                ("call", 2),
            ]
        ):
            return [*rest, ("value", key)]
        case [*rest, ("len", _), ("value", key), ("call", 1)]:
            return [*rest, ("size", key)]
        case [*rest, ("value", key), ("test", _)]:
            return [*rest, ("size", key), _PLAIN]
        case [*rest, ("constant", _), ("state", _), ("contains", _)]:
            return [*rest, _PLAIN]
        case [*rest, ("value" | "size", _) as read, ("store", _)]:
            return [*rest, read, _PLAIN]
    return tokens
