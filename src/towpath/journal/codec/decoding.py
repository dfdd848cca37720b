"""Decoding stored bytes into a value, either exactly or as far as this process can."""

from collections.abc import Callable
from typing import Any

import ormsgpack

from towpath.core.errors import UnreadableValueError
from towpath.journal.codec.form import InertRecord, Unavailable
from towpath.journal.codec.libraries import forms_of_library, standard_forms
from towpath.journal.codec.registry import find_local_class

_joins: dict[str, Callable[..., Any]] = {}


class _Reading:
    """The decoding of one value. It keeps its first error, which ormsgpack would hide."""

    __slots__ = ("error", "is_exact", "searched")

    def __init__(self, is_exact: bool) -> None:
        self.is_exact = is_exact
        self.error: UnreadableValueError | None = None
        self.searched: tuple[str, ...] = ()

    def read(self, data: bytes) -> Any:
        value = ormsgpack.unpackb(data, ext_hook=self._extension)
        if self.error is not None:
            raise self.error
        return value

    def _extension(self, code: int, data: bytes) -> Any:
        tag, *parts = ormsgpack.unpackb(data, ext_hook=self._extension)
        try:
            return self._join(tag, parts)
        except Unavailable as missing:
            name, value = missing.type_name, missing.value
            why = f"this process does not have its class as it was. {missing.fix}"
        except Exception as error:
            name, value, why = tag, parts, f"rebuilding it raised {error!r}."
        if self.is_exact and self.error is None:
            self.error = UnreadableValueError(f"Cannot read a stored {name}: {why}")
        return InertRecord(name, value)

    def _join(self, tag: str, parts: list[Any]) -> Any:
        """Rebuild a value. A search for a local class is slow, so each is made once a reading."""
        while True:
            try:
                return (_joins.get(tag) or _load_join(tag, parts))(*parts)
            except Unavailable as missing:
                if missing.local_name is None or missing.local_name in self.searched:
                    raise
                self.searched += (missing.local_name,)
                find_local_class(missing.local_name)


def _load_join(tag: str, parts: list[Any]) -> Callable[..., Any]:
    """Import the forms of the library that a tag belongs to, and return the tag's `join`."""
    from towpath.journal.codec import classes

    if tag in classes.JOINS:
        return _joins.setdefault(tag, classes.JOINS[tag])
    try:
        forms = standard_forms() | forms_of_library(tag)
        _joins.update({form.tag: form.join for form in forms.values()})
    except ImportError as error:
        raise Unavailable(tag, parts, f"Install {error.name}.") from error
    if tag not in _joins:
        raise Unavailable(tag, parts, "It was written by a newer Towpath, so upgrade.")
    return _joins[tag]


def decode_exactly(data: bytes) -> Any:
    """Return the real value or raise, since a run must not go on with anything else."""
    return _Reading(is_exact=True).read(data)


def decode_leniently(data: bytes) -> Any:
    """Return a value to look at, with an `InertRecord` for each part that cannot be rebuilt."""
    return _Reading(is_exact=False).read(data)
