"""`logging` inside a task: each record names its run and task, and the journal keeps its text.

Importing this wraps `Logger.callHandlers`. A handler on the root logger would turn `basicConfig`
and the default output to stderr off, and a record factory would see a secret that a filter removes.
"""

import copy
import logging
import re
from contextlib import suppress

import ormsgpack

from towpath.journal.log.output import LOG
from towpath.runtime.streaming.persist import keep_output
from towpath.runtime.tasks.attempt import Attempt, current_attempt
from towpath.system.diagnostics import storable

LONGEST_LINE = 4000

_FORMATTER = logging.Formatter()
_GATE = logging.getLogger("towpath.kept")
_INSTALLED = re.compile(r"[/\\](?:site|dist)-packages[/\\]")
_own_folders: list[str] = []
_call_handlers = logging.Logger.callHandlers


def _call_handlers_and_keep(self: logging.Logger, record: logging.LogRecord) -> None:
    if (attempt := current_attempt.get()) is None:
        return _call_handlers(self, record)
    vars(record).update(
        towpath_run=attempt.flow.run.id,
        towpath_task=attempt.path,
        towpath_attempt=attempt.task.attempt,
    )
    _call_handlers(self, record)
    with suppress(Exception):  # The handlers have reported a message that cannot be formatted.
        _keep(attempt, record)
    return None


def _keep(attempt: Attempt, record: logging.LogRecord) -> None:
    root = attempt.flow.run.root
    if (
        root.recorder is None
        or not (most := root.machine.plan.limits.log_lines)
        or _is_unasked(record)
    ):
        return
    if _GATE.filters:
        record = copy.copy(record)  # What a filter changes is for the journal alone.
        if not (passed := _GATE.filter(record)):
            return
        record = passed if isinstance(passed, logging.LogRecord) else record
    line = (record.levelname, record.name, _FORMATTER.format(record))
    keep_output(attempt, LOG, most, ormsgpack.packb([storable(it, LONGEST_LINE) for it in line]))


def keep_info_of(folder: str) -> None:
    """For a program that has not set logging up. Only warnings are still printed."""
    if not logging.root.handlers and logging.root.level == logging.WARNING:
        logging.root.setLevel(logging.INFO)
        _own_folders.append(folder)


def _is_unasked(record: logging.LogRecord) -> bool:
    """A library's INFO, which only `keep_info_of` has let through. It may hold a URL with a key."""
    if (
        not _own_folders
        or record.levelno >= logging.WARNING
        or not _INSTALLED.search(record.pathname)
    ):
        return False
    return not any(_INSTALLED.search(it) and record.pathname.startswith(it) for it in _own_folders)


logging.Logger.callHandlers = _call_handlers_and_keep  # type: ignore[method-assign]
