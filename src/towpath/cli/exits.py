"""How a command ends, and with which code."""

import os
import sys
import threading
from contextlib import suppress

from towpath.common.imports import if_imported
from towpath.core.status import RunStatus
from towpath.system.scheduler import has_jobs_in_flight

SUCCEEDED, FAILED, WRONG_USAGE, WAITING, CANCELLED = range(5)
AFTER_SIGNAL = 128  # Plus the signal's number, as in a shell.

_EXIT_SECONDS = 3.0
_CODES = {RunStatus.SUCCEEDED: SUCCEEDED, RunStatus.FAILED: FAILED, RunStatus.CANCELLED: CANCELLED}


def exit_code(status: RunStatus) -> int:
    return _CODES.get(status, WAITING)


def exit_in_spite_of_tasks(code: int) -> None:
    """Make sure that an exit which is under way is not held up by a task that was left behind.

    Python waits at exit for every pool of `concurrent.futures`, and so for what such a task has
    given to one. Its work would go on beside the next attempt at it.
    """

    def leave() -> None:
        if has_jobs_in_flight():
            for child in (if_imported("multiprocessing", "active_children") or list)():
                child.kill()
            with suppress(OSError, ValueError):
                sys.stdout.flush()
            os._exit(code)

    if has_jobs_in_flight():
        timer = threading.Timer(_EXIT_SECONDS, leave)
        timer.daemon = True
        timer.start()
