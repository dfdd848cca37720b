"""Importing the optional packages that only some features need."""

from collections.abc import Iterator
from contextlib import contextmanager

from towpath.core.errors import TowpathError


class MissingPackageError(TowpathError, ModuleNotFoundError):
    """A feature needs a package that is not installed."""


@contextmanager
def needing(packages: str, feature: str, extra: str = "") -> Iterator[None]:
    """Turn an `ImportError` inside the block into an error that gives the install command."""
    try:
        yield
    except ImportError as error:
        needed = f"Towpath's extra `{extra}`" if extra else packages
        cause = str(error).partition("\n")[0]
        message = f"{feature} needs {needed} ({cause}): run `pip install {packages}`."
        raise MissingPackageError(message, name=error.name) from error
