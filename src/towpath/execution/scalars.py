"""Which plain type an annotation asks for, so that text can be converted to it."""

import re
import types
import typing
from typing import Any

_PATHS = {"Path", "PurePath", "PathLike"}
_SCALARS: dict[type, set[str]] = {
    str: {"str", *_PATHS},
    bool: {"bool"},
    int: {"int"},
    float: {"int", "float"},
}


def scalar_type(annotation: Any) -> type | None:
    """`str`, `Path`, `bool`, `int` or `float`, if the annotation allows nothing else but None."""
    if isinstance(annotation, str):
        # Not evaluated: one name that is imported only for type checking would spoil them all.
        bare = re.sub(r"^(?:\w+\.)?Annotated\[([^,]*),.*", r"\1", annotation.strip("'\""))
        names = set(re.findall(r"\w+(?![\w.])", bare)) - {"None", "Optional", "Union"}
    else:
        origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
        if origin is typing.Annotated:
            return scalar_type(arguments[0])
        options = arguments if origin in (typing.Union, types.UnionType) else (annotation,)
        names = {getattr(option, "__name__", "?") for option in options} - {"NoneType"}
    if names and names <= _PATHS:
        from pathlib import Path

        return Path
    return next((kind for kind, alike in _SCALARS.items() if names and names <= alike), None)
