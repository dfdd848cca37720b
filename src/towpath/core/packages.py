"""Packages that only some features need."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from towpath.core.errors import TowpathError


class MissingPackageError(TowpathError, ModuleNotFoundError):
    pass


@contextmanager
def needing(packages: str, feature: str, extra: str = "") -> Iterator[None]:
    """Around the imports, so that a missing one is told with its fix."""
    try:
        yield
    except ImportError as error:
        needed = f"Towpath's extra `{extra}`" if extra else packages
        cause = str(error).partition("\n")[0]
        message = f"{feature} needs {needed} ({cause}): run `pip install {packages}`."
        raise MissingPackageError(message, name=error.name) from error


def if_imported(module: str, name: str) -> Any:
    """Return a module's member if the program has imported it, and otherwise None.

    A module is in `sys.modules` from the start of its import, which another thread may still be
    carrying out. So the member is asked for, and never taken for granted.
    """
    return getattr(sys.modules.get(module), name, None)


def ancestry(value: object) -> set[tuple[str, str]]:
    """Return the package and name of each of a value's classes, so that none need be imported."""
    return {(cls.__module__.partition(".")[0], cls.__name__) for cls in type(value).__mro__}
