"""Kinds of value that several commands take."""

from contextlib import suppress
from typing import Any

import click

from towpath.core.duration import Duration, seconds


def as_duration(text: str) -> Duration:
    with suppress(ValueError):
        return float(text)
    return text


class _Duration(click.ParamType[float]):
    name = "duration"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        try:
            return seconds(as_duration(value), "It")
        except ValueError:
            self.fail(f"{value!r} is not a duration such as 90, 90s, 1h or 30d.", param, ctx)


DURATION = _Duration()
