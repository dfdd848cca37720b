"""The command's exit codes."""

from towpath.core.status import RunStatus

SUCCEEDED, FAILED, WRONG_USAGE, WAITING, CANCELLED = range(5)
AFTER_SIGNAL = 128  # Plus the signal's number, as in a shell.

_CODES = {RunStatus.SUCCEEDED: SUCCEEDED, RunStatus.FAILED: FAILED, RunStatus.CANCELLED: CANCELLED}


def exit_code(status: RunStatus) -> int:
    return _CODES.get(status, WAITING)
