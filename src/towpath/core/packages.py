"""Packages that only some features need."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needing(package: str, feature: str) -> Iterator[None]:
    """Around the imports, so that a missing one is told with its fix."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = (
            f"{feature} needs {package} ({error.name} is missing): run `pip install {package}`."
        )
        raise ModuleNotFoundError(message, name=error.name) from error
