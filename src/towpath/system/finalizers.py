"""Work that the garbage collector sets off. It may strike while its thread holds any lock."""

import _thread
import gc
from collections.abc import Callable
from contextlib import suppress

_collecting: set[int] = set()


def watch_collector() -> None:
    if _note not in gc.callbacks:
        gc.callbacks.append(_note)


def outside_collector(work: Callable[[], object]) -> None:
    """Do it now or, during a collection, on another thread. `watch_collector` must come first."""
    if _thread.get_ident() not in _collecting:
        work()
        return
    with suppress(RuntimeError):  # The interpreter is ending, and its leases with it.
        _thread.start_new_thread(work, ())  # Unlike `threading`, this takes no lock.


def _note(phase: str, _: object) -> None:
    (_collecting.add if phase == "start" else _collecting.discard)(_thread.get_ident())
