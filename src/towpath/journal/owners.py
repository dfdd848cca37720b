"""Who holds a lease, and whether that process is known to be gone.

An owner is written as "machine/pid/birth/claim". The birth tells a process from a later one with
the same pid. The claim tells one lease of a process from its others.
"""

import os
import re
import sys
from contextlib import suppress
from functools import cache

_OWNER = re.compile(r"(?P<machine>.*)/(?P<pid>[0-9]{1,9})/(?P<birth>[^/]*)/[^/]*")
_live_owners: set[str] = set()


def new_owner() -> str:
    owner = f"{_this_process(os.getpid())}/{os.urandom(6).hex()}"
    _live_owners.add(owner)
    return owner


def retire(owner: str) -> None:
    _live_owners.discard(owner)


def is_this_process(owner: str) -> bool:
    return owner.rpartition("/")[0] == _this_process(os.getpid())


def is_local(owner: str) -> bool:
    """Tell whether the owner's process can be looked up from here."""
    parts = _OWNER.fullmatch(owner)
    return parts is not None and parts["machine"] == _machine() and sys.platform != "win32"


def is_gone(owner: str) -> bool:
    """False whenever it cannot be known, as for another machine: the lease must then expire."""
    if is_this_process(owner):
        return owner not in _live_owners
    parts = _OWNER.fullmatch(owner)
    if parts is None or not is_local(owner):
        return False
    pid, birth = int(parts["pid"]), parts["birth"]
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        pass
    state, actual_birth = _state_and_birth(pid)
    return state in ("Z", "X") or actual_birth not in ("", birth)


def describe(owner: str) -> str:
    if (parts := _OWNER.fullmatch(owner)) is None:  # The lease's row is damaged.
        return "an unknown process"
    return f"process {parts['pid']} on {parts['machine'].partition(' ')[0]}"


@cache
def _this_process(pid: int) -> str:
    return f"{_machine()}/{pid}/{_state_and_birth(pid)[1]}"


@cache
def _machine() -> str:
    """Equal for two processes only if a pid means the same to both, so not across containers."""
    import socket

    # Machines share host names, so with nothing better this process is a machine of its own.
    return f"{socket.gethostname()} {_process_table_id() or os.urandom(16).hex()}"


def _process_table_id() -> str:
    """Return what tells this boot and container from all others, or "" if nothing does."""
    if sys.platform == "darwin":
        import subprocess

        with suppress(OSError, subprocess.SubprocessError):
            command = ["/usr/sbin/sysctl", "-n", "kern.bootsessionuuid"]
            return subprocess.check_output(command, text=True, timeout=5).strip()
    with suppress(OSError):
        boot = _read("/proc/sys/kernel/random/boot_id").decode().strip()
        return f"{boot} {os.stat('/proc/self/ns/pid').st_ino}"
    return ""


def _state_and_birth(pid: int) -> tuple[str, str]:
    """From Linux's /proc, which also shows a killed process that its parent has not reaped."""
    try:
        fields = _read(f"/proc/{pid}/stat").rpartition(b")")[2].decode().split()
    except OSError:
        return "", ""
    return (fields[0], fields[19]) if len(fields) > 19 else ("", "")


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()
