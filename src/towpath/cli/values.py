"""A run's values for a reader: as JSON, or as a preview on one line."""

import dataclasses
import json
import math
import reprlib
from collections import deque
from collections.abc import Mapping
from datetime import date, time
from enum import Enum
from pathlib import PurePath
from typing import Any

from towpath.cli.terminal import printable
from towpath.journal.codec.form import InertRecord

_PREVIEW_LENGTH = 120


def to_json(value: Any) -> str:
    return json.dumps(_plain(value), allow_nan=False)


def readable_json(value: Any) -> str:
    return json.dumps(_plain(value), ensure_ascii=False)


def preview(value: Any) -> str:
    text = printable(_Preview().repr(value))
    return text if len(text) <= _PREVIEW_LENGTH else text[: _PREVIEW_LENGTH - 1] + "…"


def public_fields(record: Any) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(record))
    return {name: getattr(record, name, None) for name in names if not name.startswith("_")}


def _plain(value: Any) -> Any:
    """What JSON lacks becomes text. A table, an array or bytes are only described."""
    if isinstance(value, Enum):
        return _plain(value.value)
    if isinstance(value, InertRecord):
        return _plain(value.value)
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if value is None or isinstance(value, str | int):
        return _bulk(value) or value
    if isinstance(value, Mapping):
        return {_key(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset | deque):
        return [_plain(item) for item in value]
    if isinstance(value, date | time):
        return value.isoformat()
    if dataclasses.is_dataclass(value):
        return _plain(public_fields(value))
    if hasattr(type(value), "model_fields"):
        return _plain(dict(value))
    if getattr(value, "shape", None) == () and type(item := value.item()) is not type(value):
        return _plain(item)
    return _bulk(value) or str(value)


def _key(key: Any) -> str:
    plain = _plain(key)
    return plain if isinstance(plain, str) else json.dumps(plain)


def _bulk(value: Any) -> str | None:
    if isinstance(value, bytes | bytearray):
        return f"<{len(value):,} bytes>"
    if isinstance(value, int) and value.bit_length() > 10_000:  # Python refuses to print it.
        return f"<an int of {value.bit_length():,} bits>"
    shape = getattr(value, "shape", None)
    if isinstance(shape, tuple) and shape and all(type(size) is int for size in shape):
        return f"<{type(value).__name__} {' × '.join(f'{size:,}' for size in shape)}>"
    return None


class _Preview(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxstring = self.maxother = _PREVIEW_LENGTH
        self.maxlevel, self.maxdict = 3, 6

    def repr1(self, x: Any, level: int) -> str:
        if isinstance(x, PurePath | date | time):
            return str(x)
        fields = x.value if isinstance(x, InertRecord) else getattr(x, "__dict__", None)
        if isinstance(fields, dict) and {"type", "content"} <= fields.keys():  # A chat message.
            return f"{fields['type']}: {self.repr1(fields['content'], level)}"
        return _bulk(x) or super().repr1(x, level)
