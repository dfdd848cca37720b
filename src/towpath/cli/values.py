"""A run's value as a preview on one line."""

import reprlib
from datetime import date, time
from pathlib import PurePath
from typing import Any

from towpath.common.text import printable
from towpath.reports.values import bulk, message_in

_PREVIEW_LENGTH = 120


def preview(value: Any, last_message_only: bool = False) -> str:
    is_chat = (
        last_message_only
        and type(value) is list
        and len(value) > 1
        and message_in(value[-1]) is not None
    )
    text = printable(f"[… {_Preview().repr(value[-1])}]" if is_chat else _Preview().repr(value))
    return text if len(text) <= _PREVIEW_LENGTH else text[: _PREVIEW_LENGTH - 1] + "…"


class _Preview(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxstring = self.maxother = _PREVIEW_LENGTH
        self.maxlevel, self.maxdict = 3, 6

    def repr1(self, x: Any, level: int) -> str:
        if isinstance(x, PurePath | date | time):
            return str(x)
        if (said := message_in(x)) is not None:
            return f"{said[0]}: {self.repr1(said[1], level)}"
        return bulk(x) or super().repr1(x, level)
