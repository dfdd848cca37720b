"""A run's value as a preview on one line."""

import reprlib
from datetime import date, time
from pathlib import PurePath
from typing import Any

from towpath.cli.terminal import printable
from towpath.journal.codec.form import InertRecord
from towpath.reports.values import bulk

_PREVIEW_LENGTH = 120


def preview(value: Any) -> str:
    text = printable(_Preview().repr(value))
    return text if len(text) <= _PREVIEW_LENGTH else text[: _PREVIEW_LENGTH - 1] + "…"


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
        return bulk(x) or super().repr1(x, level)
