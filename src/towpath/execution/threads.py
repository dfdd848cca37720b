"""Threads for sync tasks.

Not `concurrent.futures`: it joins its threads at exit, so a task that the run has left behind
(the loser of a race, or one in flight at Ctrl-C) would keep the program from ending.
"""

import os
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

_IDLE_SECONDS = 20.0


class _Threads:
    """As many as there are jobs. Each run bounds its own, and one run never starves another."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._jobs: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._lock = threading.Lock()
        self._idle = 0

    def submit(self, job: Callable[[], object]) -> None:
        """`job` must not raise."""
        with self._lock:
            has_idle = self._idle > 0
            self._idle -= has_idle
        if not has_idle:
            threading.Thread(target=self._work, name="towpath-task", daemon=True).start()
        self._jobs.put(job)

    def _work(self) -> None:
        while True:
            try:
                self._jobs.get(timeout=_IDLE_SECONDS)()
            except Empty:
                with self._lock:
                    if self._idle:  # Else a job is on its way, and counts on this thread.
                        self._idle -= 1
                        return
            else:
                with self._lock:
                    self._idle += 1


_threads = _Threads()
submit = _threads.submit

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_threads.reset)
