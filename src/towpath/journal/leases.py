"""Holding threads: one owner at a time, renewed off the path of user code."""

import os
import threading
import time
from contextlib import suppress

from towpath.core.errors import JournalError
from towpath.journal import owners
from towpath.journal.base import Holder, Journal, Lease

DEFAULT_LEASE_SECONDS = 15.0


class Keeper:
    """The leases that one engine or saver holds. Its thread runs only while there are some."""

    def __init__(self, journal: Journal, seconds: float = DEFAULT_LEASE_SECONDS) -> None:
        self.journal = journal
        self._seconds = seconds
        self._forget()

    def acquire(self, thread: str) -> Lease | None:
        """None while the thread has a live owner."""
        if self._pid != os.getpid():
            self._forget()
        holder = self.journal.holder(thread)
        if holder is not None and _is_live(holder):
            return None
        oust = holder.owner if holder is not None and owners.is_gone(holder.owner) else None
        owner = owners.new_owner()
        lease = None
        try:
            lease = self.journal.claim(thread, owner, self._seconds, oust)
        finally:
            if lease is None:
                owners.retire(owner)
        if lease is not None:
            self._keep(lease, owner)
        return lease

    def live_holder(self, thread: str) -> Holder | None:
        holder = self.journal.holder(thread)
        return holder if holder is not None and _is_live(holder) else None

    def release(self, lease: Lease) -> None:
        with self._lock:
            owner = self._held.pop(lease)
        try:
            # The work is recorded, and a lease that cannot be given back expires by itself.
            with suppress(JournalError):
                self.journal.release(lease)
        finally:
            owners.retire(owner)

    def _forget(self) -> None:
        """A forked child has its parent's memory, but neither its leases nor its threads."""
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._held: dict[Lease, str] = {}
        self._is_renewing = False

    def _keep(self, lease: Lease, owner: str) -> None:
        with self._lock:
            self._held[lease] = owner
            if not self._is_renewing:
                threading.Thread(target=self._renew, name="towpath-leases", daemon=True).start()
                self._is_renewing = True

    def _renew(self) -> None:
        while True:
            time.sleep(self._seconds / 3)
            with self._lock:
                leases = list(self._held)
                if not leases:
                    self._is_renewing = False
                    return
            # If the journal stays unwritable, the run's next commit says so.
            with suppress(JournalError):
                self.journal.renew(leases, self._seconds)


def _is_live(holder: Holder) -> bool:
    return holder.seconds_left > 0 and not owners.is_gone(holder.owner)
