"""The commands that record a person's word on a run, and run nothing: `retry`, `answer`, `fork`."""

import getpass
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from towpath.cli import summary
from towpath.cli.database import db_option, open_existing
from towpath.cli.hints import next_step
from towpath.cli.inputs import json_or_text, read_setting, split_setting
from towpath.cli.reading import json_option
from towpath.cli.report import Report
from towpath.cli.terminal import say
from towpath.cli.values import preview, to_json
from towpath.engine.run import Run

_KINDS = (str, Path, bool, int, float)


@click.command()
@click.argument("id")
@click.argument("task", required=False)
@db_option
@json_option
def retry(id: str, task: str | None, db: str, as_json: bool) -> None:
    """Make a failed run's failed tasks, or just TASK, due again. Then resume it."""
    with open_existing(db) as engine:
        _tell(engine.get(id).retry(task), db, as_json)


@click.command(context_settings={"ignore_unknown_options": True})  # VALUE may be -1.
@click.argument("id")
@click.argument("value")
@click.option("--question", help="Of several: its id, or its task's name.")
@click.option("--by", help="Who answers.  [default: your user name]")
@db_option
@json_option
def answer(
    id: str, value: str, question: str | None, by: str | None, db: str, as_json: bool
) -> None:
    """Answer a run's question, once. VALUE is JSON, or else text. Then resume it."""
    with suppress(KeyError, OSError):  # A container's user may have no name.
        by = by or getpass.getuser()
    with open_existing(db) as engine:
        run = engine.get(id)
        asked = (it for it in run.questions if question in (None, it.id, it.task))
        takes_text = any(_is_text(it.response_schema or {}) for it in asked)
        given = value if takes_text else json_or_text("VALUE", value)
        run.answer(given, question, by)
        if not as_json:
            say(f"Answered {preview(given)}")
        _tell(run, db, as_json)


def _is_text(schema: dict[str, Any]) -> bool:
    return {
        it.get("type") for it in schema.get("anyOf", [schema]) if isinstance(it.get("type"), str)
    } - {"null"} == {"string"}


@click.command()
@click.argument("id")
@click.option("--at", help="A task's name, or a graph's checkpoint id or step.")
@click.option("--set", "settings", metavar="KEY=VALUE", multiple=True, help="One update.")
@click.option("--id", "new_id", help="The new run's id.")
@db_option
@json_option
def fork(
    id: str, at: str | None, settings: tuple[str, ...], new_id: str | None, db: str, as_json: bool
) -> None:
    """Make a new run that goes on from an earlier point of this one. Then resume it."""
    with open_existing(db) as engine:
        run = engine.get(id)
        _tell(run.fork(at, _update(run, settings), id=new_id), db, as_json)


def _update(run: Run, settings: Iterable[str]) -> dict[str, Any]:
    """Each is read as `run` would read it or, if it has no annotation, as the run's own value."""
    pairs = [split_setting(setting) for setting in settings]
    values = Report.of(run).input() | run.state if pairs else {}
    named = run._reader.start_of(run._row()).shape.load()["types"]

    def kind_of(key: str) -> type | None:
        by_name = (kind for kind in _KINDS if kind.__name__ == named.get(key))
        by_value = (kind for kind in _KINDS if isinstance(values.get(key), kind))
        return next(by_name, None) or next(by_value, None)

    return {key: read_setting(key, text, kind_of(key)) for key, text in pairs}


def _tell(run: Run, db: str, as_json: bool) -> None:
    report = Report.of(run)
    if as_json:
        say(to_json(report.as_json()))
    else:
        say("\n".join([summary.headline(report), *next_step(report, db)]))
