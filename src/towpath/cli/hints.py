"""The command that carries a stopped run on, ready to be pasted into a shell."""

import os
import shlex
from collections.abc import Iterator, Sequence

from towpath.cli.database import DEFAULT_DB
from towpath.cli.terminal import local_time
from towpath.common.text import printable
from towpath.core.state.effects import IN_DOUBT, EffectStatus
from towpath.core.status import ENDED, RunStatus
from towpath.engine.records import EffectInfo
from towpath.journal.addresses import (
    absolute_location,
    is_postgres,
    without_password,
)
from towpath.reports.report import Report
from towpath.system.scheduler import moment

_UNDONE = (EffectStatus.COMPENSATED, EffectStatus.HANDED_OVER)


def next_step(report: Report, db: str, app: str | None = None) -> Iterator[str]:
    """`app` is the one that this very command was given, if it was given one."""
    if db == ":memory:":
        return
    effects, id = report.run.effects(), report.row.id
    is_left = not report.run.is_held()
    if stuck := [effect for effect in effects if effect.needs_attention]:
        yield from _resolving(stuck[0], id, db)
        yield "  " + _command(report, db, app, needs_retry=False)
    elif report.shown_status == RunStatus.FAILED and any(it.status in _UNDONE for it in effects):
        yield "It has given up its effects, as listed. Once the cause is fixed, redo them with:"
        yield "  " + printable(_towpath("fork", [id], db))
    elif is_left and report.row.status not in ENDED and report.run.cancellation() is not None:
        yield "It has cleaning up to do. Let it finish that with:"
        yield "  " + _command(report, db, app, needs_retry=False)
    elif is_left and report.row.status in (RunStatus.COMPENSATING, RunStatus.NEEDS_ATTENTION):
        yield "Carry it on with:"
        yield "  " + _command(report, db, app, needs_retry=False)
    elif report.shown_status == RunStatus.FAILED:
        if report.error is not None and report.error.task is None:
            yield "A retry keeps the run's input. If that is the cause, start a new run."
        yield "Once the cause is fixed, run what is left with:"
        yield "  " + _command(report, db, app, needs_retry=True)
    elif report.shown_status == RunStatus.WAITING and (questions := report.run.questions()):
        which = ["--question", questions[0].id] if len(questions) > 1 else []
        yield f"Answer {'each' if which else 'it'}, and then carry the run on, with:"
        yield "  " + printable(_towpath("answer", [report.row.id, "VALUE"], db, which))
        yield "  " + _command(report, db, app, needs_retry=False)
    elif report.row.wake_at is not None:
        wakes_at = moment(report.row.wake_at)
        yield f"It is due at {local_time(wakes_at)}. A worker then carries it on, or you do with:"
        yield "  " + _command(report, db, app, needs_retry=False)
    elif report.row.queued_for is not None and report.shown_status == RunStatus.QUEUED:
        yield printable(f"It waits for the runs before it on thread {report.row.queued_for}.")
    elif report.shown_status in ("interrupted", RunStatus.QUEUED, RunStatus.WAITING):
        yield "Carry it on with:"
        yield "  " + _command(report, db, app, needs_retry=False)


def _resolving(effect: EffectInfo, id: str, db: str) -> Iterator[str]:
    def say_so(*flags: str) -> str:
        return "  " + printable(_towpath("resolve", [id, effect.key], db, flags))

    if effect.status in IN_DOUBT:
        yield printable(f"Find out whether {effect.name} has happened, and say so with one of:")
        yield from (say_so("--done", "--result", "VALUE"), say_so("--not-done"))
        yield "Then carry the run on with:"
    else:
        yield printable(f"If you undo {effect.name} by hand, say so with:")
        yield say_so("--done")
        yield "Then, or to try its compensation again, run:"


def resume_command(id: str, app: str, db: str) -> str:
    return printable(_towpath("resume", [id, app], db))


def _command(report: Report, db: str, app: str | None, needs_retry: bool) -> str:
    id, steps = report.row.id, []
    if app is None:
        origin = report.run.origin()
        app = origin.get("app", "APP")
        if origin.get("folder", os.getcwd()) != os.getcwd():
            steps.append(shlex.join(["cd", origin["folder"]]))
            db = absolute_location(db)
    if needs_retry:
        steps.append(_towpath("retry", [id], db))
    steps.append(_towpath("resume", [id, app], db))
    return printable(" && ".join(steps))


def _towpath(command: str, arguments: list[str], db: str, more: Sequence[str] = ()) -> str:
    in_environment = os.environ.get("TOWPATH_DB")
    is_implied = (
        is_postgres(db) if db == in_environment else db == DEFAULT_DB and not in_environment
    )
    options = [*more] if is_implied else [*more, "--db", without_password(db)]
    if any(argument.startswith("-") for argument in arguments):
        return shlex.join(["towpath", command, *options, "--", *arguments])
    return shlex.join(["towpath", command, *arguments, *options])
