"""The process that stands between a run and its isolated task, on systems that can fork.

The task cannot be trusted to notice that its parent has died, since it may hold the interpreter's
lock for hours. Nor can it end its own children once it has been killed. The supervisor runs no user
code, so it can do both. It leads the process group of the task and of all that the task starts.
"""

import ctypes
import os
import select
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

STOP, RETURNED = b"x", b"."
"""What the parent says. A task that has returned may leave a daemon behind on purpose."""

_POLL_SECONDS = 0.1
_PR_SET_CHILD_SUBREAPER = 36


def supervise(control: int) -> None:
    """Fork, and return in the child, which runs the task. The supervisor never returns.

    `control` is a socket to the parent. Any byte from there stops the task, and the task's exit
    code is written there. Standard output is the socket that the task reports on.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    parent, task = os.getppid(), os.fork()
    if not task:
        os.close(control)
        return
    try:
        os.close(0)
        status, word = _wait(task, parent, control)
        with suppress(OSError):
            if word != RETURNED:
                _kill_orphans()
        with suppress(OSError):
            os.write(control, str(os.waitstatus_to_exitcode(status)).encode())
            socket.socket(fileno=1).shutdown(socket.SHUT_WR)
    finally:
        os.killpg(0, signal.SIGKILL)


def _wait(task: int, parent: int, control: int) -> tuple[int, bytes]:
    """Wait for the task to end, or kill it. Return its wait status, and the parent's word."""
    poll = select.poll()
    poll.register(control, select.POLLIN)
    status = None
    # The socket stays open past the parent's death if a fork of the parent has inherited it.
    while not poll.poll(_POLL_SECONDS * 1000) and os.getppid() == parent:
        while status is None and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            status = ended[1] if ended[0] == task else None
        if status is not None:
            break
    if status is None:
        os.kill(task, signal.SIGKILL)
        status = os.waitpid(task, 0)[1]
    word = b""
    with suppress(OSError):
        word = os.read(control, 1) if poll.poll(0) else b""
    return status, word


def _kill_orphans() -> None:
    """Kill what the task has left outside its process group, which Linux hands to a subreaper."""
    while orphans := [pid for pid, parent in _processes() if parent == os.getpid()]:
        for pid in orphans:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _processes() -> Iterator[tuple[int, int]]:
    """Yield the id of each process and of its parent, where there is a /proc."""
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):
            yield int(stat.parent.name), int(stat.read_bytes().rpartition(b")")[2].split()[1])
