"""`logging` inside a task: each record names its run and task, and the journal keeps its text.

Importing this wraps `Logger.callHandlers`. A handler on the root logger would turn `basicConfig`
and the default output to stderr off, and a record factory would see a secret that a filter removes.
"""

import logging
from contextlib import suppress

import ormsgpack

from towpath.execution.attempt import Attempt
from towpath.execution.remarks import keep_remark
from towpath.execution.reports import storable
from towpath.execution.task_config import current_attempt
from towpath.journal.remarks import LOG

LONGEST_LINE = 4000

_FORMATTER = logging.Formatter()
_call_handlers = logging.Logger.callHandlers


def _call_handlers_and_keep(self: logging.Logger, record: logging.LogRecord) -> None:
    if (attempt := current_attempt.get()) is None:
        return _call_handlers(self, record)
    vars(record).update(
        towpath_run=attempt.execution.run_id,
        towpath_task=attempt.path,
        towpath_attempt=attempt.task.attempt,
    )
    _call_handlers(self, record)
    with suppress(Exception):  # The handlers have reported a message that cannot be formatted.
        _keep(attempt, record)
    return None


def _keep(attempt: Attempt, record: logging.LogRecord) -> None:
    root = attempt.holders()[-1].execution
    root = getattr(root, "root", root)  # A compensation's lines are its run's.
    if root.recorder is not None and (most := root.machine.plan.limits.log_lines):
        line = (record.levelname, record.name, _FORMATTER.format(record))
        keep_remark(
            attempt, LOG, most, ormsgpack.packb([storable(it, LONGEST_LINE) for it in line])
        )


logging.Logger.callHandlers = _call_handlers_and_keep  # type: ignore[method-assign]
