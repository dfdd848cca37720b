"""Moving work out of the garbage collector, which may run while its thread holds any lock.

A stream that its reader has dropped is closed by the collector, and must then release its lease.
Doing that on the spot would deadlock if the collection had begun inside a call of the journal.
"""

import _thread
import gc
from collections.abc import Callable
from contextlib import suppress

from towpath.system.process import process


def watch_collector() -> None:
    """Start noting which threads are collecting, so that `outside_collector` can tell."""
    if _note_phase not in gc.callbacks:
        gc.callbacks.append(_note_phase)


def outside_collector(work: Callable[[], object]) -> None:
    """Do the work now or, if this thread is in the middle of a collection, on a new thread."""
    if _thread.get_ident() not in process.collecting_threads:
        work()
        return
    with suppress(RuntimeError):  # The interpreter is ending, and its leases with it.
        _thread.start_new_thread(work, ())  # Unlike `threading`, this takes no lock.


def _note_phase(phase: str, _: object) -> None:
    threads = process.collecting_threads
    (threads.add if phase == "start" else threads.discard)(_thread.get_ident())
