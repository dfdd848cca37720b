"""Who holds a lease, and whether that process is known to be gone.

An owner is written as "machine/pid/birth/claim". The birth tells a process from a later one with
the same pid. The claim tells one lease of a process from its others.
"""

import os
import sys
from functools import cache

_live_owners: set[str] = set()


def new_owner() -> str:
    owner = f"{_this_process(os.getpid())}/{os.urandom(6).hex()}"
    _live_owners.add(owner)
    return owner


def retire(owner: str) -> None:
    _live_owners.discard(owner)


def is_this_process(owner: str) -> bool:
    return owner.rpartition("/")[0] == _this_process(os.getpid())


def is_gone(owner: str) -> bool:
    """False whenever it cannot be known, as for another machine: the lease must then expire."""
    if is_this_process(owner):
        return owner not in _live_owners
    machine, pid, birth, _ = owner.rsplit("/", 3)
    if machine != _machine() or sys.platform == "win32":
        return False
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        pass
    state, actual_birth = _state_and_birth(int(pid))
    return state in ("Z", "X") or actual_birth not in ("", birth)


def describe(owner: str) -> str:
    machine, pid, _, _ = owner.rsplit("/", 3)
    return f"process {pid} on {machine.partition(' ')[0]}"


@cache
def _this_process(pid: int) -> str:
    return f"{_machine()}/{pid}/{_state_and_birth(pid)[1]}"


@cache
def _machine() -> str:
    """Equal for two processes only if a pid means the same to both, so not across containers."""
    import socket

    try:
        boot = _read("/proc/sys/kernel/random/boot_id").decode().strip()
        return f"{socket.gethostname()} {boot} {os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return socket.gethostname()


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
