"""Holding threads: one owner at a time, renewed off the path of user code.

A stream holds its thread while its reader has the floor, and that reader may never come back. So
the lease is *parked* meanwhile. A parked lease gives way at once to its own reader, and after a
moment to anybody else in the process. It is not renewed, so for other processes it runs out.

Who holds a lease, and whether that process is known to be gone.

An owner is written as "machine/pid/birth/claim". The birth tells a process from a later one with
the same pid. The claim tells one lease of a process from its others.
"""

import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import NamedTuple

from towpath.core.errors import JournalError, LeaseLostError
from towpath.journal.protocols import Journal, Lease, Ownership, lease_lost
from towpath.journal.state.cache import StateCache
from towpath.system.clock import pauses
from towpath.system.scheduler import scheduler

DEFAULT_LEASE_SECONDS = 15.0
PARKING_SECONDS = 2.0
POLL_SECONDS = 0.2

Listener = Callable[[bool], None]
"""Called at each poll, off the path of user code, with whether its thread has mail."""


class _Parking(NamedTuple):
    since: float
    reader: object
    give_way: Callable[[], None]

    @property
    def is_overdue(self) -> bool:
        return scheduler().monotonic() - self.since > PARKING_SECONDS


_parked: dict[str, _Parking] = {}  # By owner.
_listeners: dict[str, Listener] = {}


class LeaseManager:
    """The leases that one engine or saver holds. Its thread runs only while there are some."""

    def __init__(self, journal: Journal, seconds: float = DEFAULT_LEASE_SECONDS) -> None:
        self.journal = journal
        self._seconds = seconds
        self._forget()

    def acquire(self, thread: str, reader: object = None) -> Lease | None:
        """None while the thread has a live owner. `reader` is who asks, as given to `parked`."""
        if self._pid != os.getpid():
            self._forget()
        holder, oust = self.journal.leases.ownership(thread), None
        has_given_way = holder is not None and _gives_way(holder.owner, reader)
        if holder is not None:
            if has_given_way or is_gone(holder.owner):
                oust = holder.owner
            elif holder.seconds_left > 0:
                return None
        owner = new_owner()
        lease = None
        try:
            lease = self.journal.leases.acquire(thread, owner, self._seconds, oust)
        finally:
            if lease is None:
                retire_owner(owner)
        if lease is not None:
            self._keep(lease, owner)
            if holder is not None and not has_given_way:
                self._inherited.add(lease)
        return lease

    def follows_a_crash(self, lease: Lease) -> bool:
        """Return whether the thread's last owner died or fell silent, and so never released it."""
        return lease in self._inherited

    @contextmanager
    def holding(
        self, thread: str, if_busy: Callable[[], object] = lambda: None, reader: object = None
    ) -> Iterator[Lease]:
        """Waits for the thread. `if_busy` is called before each wait, and may raise to give up."""
        waits = pauses()
        while True:
            with self.holding_if_free(thread, reader) as lease:
                if lease is not None:
                    yield lease
                    return
            if_busy()
            scheduler().sleep(next(waits))

    @contextmanager
    def holding_if_free(self, thread: str, reader: object = None) -> Iterator[Lease | None]:
        lease = self.acquire(thread, reader)
        try:
            yield lease
        finally:
            if lease is not None:
                self.release(lease)

    @contextmanager
    def preemptible(self, lease: Lease, reader: object, stop: Callable[[], None]) -> Iterator[None]:
        """`stop` is called if the lease gives way in this process."""
        owner = self._held[lease]
        parking = _parked[owner] = _Parking(scheduler().monotonic(), reader, stop)
        try:
            yield
        finally:
            has_given_way = _parked.pop(owner, None) is None
        if has_given_way:
            raise LeaseLostError(
                f"Another call took over thread {lease.thread!r} while this stream was not being "
                "read, so the stream has stopped. Read a stream to its end first, or close it."
            )
        if parking.is_overdue:
            self.journal.leases.renew([lease], self._seconds)
            holder = self.journal.leases.ownership(lease.thread)
            if holder is None or holder.owner != owner:
                raise lease_lost(lease)

    def listen(self, lease: Lease, listener: Listener) -> None:
        """Until the lease is released."""
        _listeners[self._held[lease]] = listener

    def notify_owner(self, thread: str) -> None:
        """If this very process has the thread, let it read its mail now."""
        holder = self.journal.leases.ownership(thread)
        if holder is not None and is_this_process(holder.owner):
            _listeners.get(holder.owner, lambda has_mail: None)(True)

    def live_ownership(self, thread: str) -> Ownership | None:
        holder = self.journal.leases.ownership(thread)
        return holder if holder is not None and is_live(holder) else None

    def release(self, lease: Lease) -> None:
        with self._lock:
            owner = self._held.pop(lease)
        self._inherited.discard(lease)
        _listeners.pop(owner, None)
        try:
            # The work is recorded, and a lease that cannot be given back expires by itself.
            with suppress(JournalError):
                self.journal.leases.release(lease)
        finally:
            retire_owner(owner)

    def _forget(self) -> None:
        """A forked child has its parent's memory, but neither its leases nor its threads."""
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._held: dict[Lease, str] = {}
        self._inherited: set[Lease] = set()
        self._is_tending = False
        self.state_cache = StateCache()

    def _keep(self, lease: Lease, owner: str) -> None:
        with self._lock:
            self._held[lease] = owner
            if not self._is_tending:
                scheduler().start_thread(self._tend, "towpath-leases")
                self._is_tending = True

    def _tend(self) -> None:
        renew_at = scheduler().monotonic() + self._seconds / 3
        while True:
            scheduler().sleep(min(POLL_SECONDS, self._seconds / 3))
            is_due = scheduler().monotonic() >= renew_at
            with self._lock:
                if is_due and not self._held:
                    self._is_tending = False
                    return
                held = self._held.copy()
            # If the journal stays unwritable, the run's next commit says so.
            with suppress(JournalError):
                if is_due:
                    renew_at = scheduler().monotonic() + self._seconds / 3
                    leases = [lease for lease, owner in held.items() if not _is_left(owner)]
                    self.journal.leases.renew(leases, self._seconds)
                self._deliver(held)

    def _deliver(self, held: dict[Lease, str]) -> None:
        addressees = self.journal.inbox.threads() if held else ()
        for lease, owner in held.items():
            if (listener := _listeners.get(owner)) is not None:
                if lease.thread in addressees:  # It commits, which must not hold up a renewal.
                    scheduler().start_thread(partial(_tell, listener), "towpath-mail")
                else:
                    listener(False)


def _tell(listener: Listener) -> None:
    with suppress(JournalError):
        listener(True)


def is_live(holder: Ownership) -> bool:
    return holder.seconds_left > 0 and not is_gone(holder.owner)


def _is_left(owner: str) -> bool:
    parking = _parked.get(owner)
    return parking is not None and parking.is_overdue


def _gives_way(owner: str, reader: object) -> bool:
    parking = _parked.get(owner)
    if parking is None or not (parking.reader is reader or parking.is_overdue):
        return False
    # Whoever takes it out first wins: this caller, or the reader coming back.
    if _parked.pop(owner, None) is None:
        return False
    parking.give_way()
    return True


_OWNER = re.compile(r"(?P<machine>.*)/(?P<pid>[0-9]{1,9})/(?P<birth>[^/]*)/[^/]*")
_live_owners: set[str] = set()


def first_token() -> int:
    """Return a new thread's fencing token, which the owner of a deleted thread cannot hold."""
    return time.time_ns() // 1000


def new_owner() -> str:
    owner = f"{_this_process(os.getpid())}/{os.urandom(6).hex()}"
    _live_owners.add(owner)
    return owner


def retire_owner(owner: str) -> None:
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


def describe_owner(owner: str) -> str:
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
