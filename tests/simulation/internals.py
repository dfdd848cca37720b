"""All that the simulation needs of Towpath's private modules: a scheduler, a clock and a journal.

The other modules use only the public API.
"""

from collections import defaultdict

from towpath import JournalError, LeaseLostError
from towpath.journal.backends.memory import MemoryJournal
from towpath.journal.protocols import Append, Journal
from towpath.system.clock import SystemClock
from towpath.system.scheduler import Scheduler, current_scheduler

__all__ = ["Clock", "Connection", "Database", "Scheduler", "current_scheduler"]


class Clock(SystemClock):
    """The time that runs record, read from a function."""

    def __init__(self, now):
        self._timestamp = self._ticks = now

    def _stopwatch(self):
        return self._timestamp


class Database:
    """The journal that all processes share. It outlives them, as one on disk does."""

    def __init__(self, clock, promise):
        self.journal = MemoryJournal()
        self.journal.clock = clock
        self._last_seq = defaultdict(int)
        self.status_changes = 0
        self.owners = {}  # The process of each owner that has claimed a lease.
        self._leases = {}  # By thread: its latest lease, and the process that has claimed it.
        self._promise = promise

    def append(self, append):
        self.journal.append(append)
        self.status_changes += bool(append.runs)
        for entry in append.entries:
            self._last_seq[append.lease.thread] = entry.seq + entry.size - 1

    def stored_up_to(self, thread):
        """Return the number of the thread's last stored event."""
        return self._last_seq[thread]

    def note_claim(self, lease, owner, process):
        if lease.thread in self._leases:
            try:
                self.journal.append(Append(self._leases[lease.thread][0]))
                self._promise(False, "a replaced owner could write")
            except LeaseLostError:
                pass
        self._leases[lease.thread], self.owners[owner] = (lease, process), process

    def expire_leases(self, process):
        self.journal.renew([lease for lease, it in self._leases.values() if it is process], -1)


class Connection(Journal):
    """One process's way to the database. It is cut when the process dies.

    `write_fault()` says what befalls a write: "crash", "lost acknowledgement" or None.
    """

    name = "the simulated journal"

    def __init__(self, database, process, is_durable, write_fault):
        self.is_durable = is_durable
        self._database, self._process, self._write_fault = database, process, write_fault

    def append(self, append):
        self._process.check_alive()
        fault = self._write_fault()
        if fault != "crash" or self._process.random() < 0.5:
            self._store(append)
        if fault == "crash":
            self._process.die()
        if fault:
            raise JournalError("The write was not acknowledged.")

    def append_all(self, appends):
        # They come in the order of their writers' addresses, which no seed decides.
        in_order = sorted(appends, key=lambda it: it.lease.thread)
        errors = dict(zip(map(id, in_order), super().append_all(in_order), strict=True))
        return [errors[id(it)] for it in appends]

    def claim(self, thread, owner, *terms):
        if lease := self._call("claim", thread, owner, *terms):
            self._database.note_claim(lease, owner, self._process)
        return lease

    def holder(self, thread):
        return self._as_seen_from_here(self._call("holder", thread))

    def at_work(self):
        return [(run, self._as_seen_from_here(holder)) for run, holder in self._call("at_work")]

    def runs(self, **query):
        # A DAG ranks its tasks by how long they took in earlier runs, which is real time.
        is_for_ranking = query.get("flow") and query.get("status")
        return [] if is_for_ranking else self._call("runs", **query)

    def _store(self, append):
        self._database.append(append)

    def _call(self, method, *args, **named):
        self._process.check_alive()
        return getattr(self._database.journal, method)(*args, **named)

    def _as_seen_from_here(self, holder):
        """All owners are really of this process, so disguise the others as of another machine."""
        if holder is None or self._database.owners[holder.owner] is self._process:
            return holder
        return holder._replace(owner=f"not {holder.owner}")


def _passing_on(method):
    return lambda self, *args, **named: self._call(method, *args, **named)


for _method in Connection.__abstractmethods__:
    setattr(Connection, _method, _passing_on(_method))
Connection.__abstractmethods__ = frozenset()
