"""Looking at optional packages without importing them."""

import sys
from typing import Any


def if_imported(module: str, name: str) -> Any:
    """Return a module's member if the program has imported it, and otherwise None.

    A module is in `sys.modules` from the start of its import, which another thread may still be
    carrying out. So the member is asked for, and never taken for granted.
    """
    return getattr(sys.modules.get(module), name, None)


def ancestry(value: object) -> set[tuple[str, str]]:
    """Return the package and name of each of a value's classes, so that none need be imported."""
    return {(cls.__module__.partition(".")[0], cls.__name__) for cls in type(value).__mro__}
