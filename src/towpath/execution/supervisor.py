"""The process that stands between a run and its isolated task, on systems that can fork.

The task cannot be trusted to notice that its parent has died, since it may hold the interpreter's
lock for hours. Nor can it end its own children once it has been killed. The supervisor runs no user
code, so it can do both. It leads the process group of the task and of all that the task starts.
"""

import os
import select
import signal
from contextlib import suppress

_POLL_SECONDS = 0.1


def supervise(control: int) -> None:
    """Fork, and return in the child, which runs the task. The supervisor never returns.

    `control` is a socket to the parent. Any byte from there stops the task, and the task's exit
    code is written there.
    """
    parent, task = os.getppid(), os.fork()
    if not task:
        os.close(control)
        return
    try:
        os.close(0)
        os.close(1)
        code = os.waitstatus_to_exitcode(_wait(task, parent, control))
        with suppress(OSError):
            os.write(control, str(code).encode())
    finally:
        os.killpg(0, signal.SIGKILL)


def _wait(task: int, parent: int, control: int) -> int:
    """Return the task's wait status, once it has ended or has had to be killed."""
    poll = select.poll()
    poll.register(control, select.POLLIN)
    # The socket stays open past the parent's death if a fork of the parent has inherited it.
    while not poll.poll(_POLL_SECONDS * 1000) and os.getppid() == parent:
        ended, status = os.waitpid(task, os.WNOHANG)
        if ended:
            return status
    os.kill(task, signal.SIGKILL)
    return os.waitpid(task, 0)[1]
