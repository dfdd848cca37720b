"""Threads that run one at a time, in an order that a seed decides, on a clock that jumps."""

import math
import threading
from collections import deque
from contextlib import ExitStack, contextmanager
from queue import Empty
from types import SimpleNamespace
from unittest.mock import patch

from towpath.engine import answering, steering
from towpath.execution import closing, effect_calls, execution, setbacks, sync_driver, threads
from towpath.journal.clock import SystemClock


class Scheduler(SystemClock):
    def __init__(self, chance):
        self.time = 0.0
        self._chance = chance
        self._paused = {}  # By each thread's baton: what it waits for, and until when.

    def _timestamp(self):
        return self.time

    _ticks = _timestamp

    def _stopwatch(self):
        return self._timestamp

    def pause(self, until=lambda: True, timeout=None):
        """Let any thread go on, and come back once the condition holds or the time is up."""
        baton = threading.Lock()
        baton.acquire()
        self._paused[baton] = (until, math.inf if timeout is None else self.time + timeout)
        self._pass_on()
        assert baton.acquire(timeout=60), "every thread waits for another"

    def sleep(self, seconds):
        self.pause(lambda: False, max(seconds, 0.5))

    def submit(self, job):
        def run():
            baton.acquire()
            try:
                job()
            finally:
                self._pass_on()

        baton = threading.Lock()
        baton.acquire()
        self._paused[baton] = (lambda: True, math.inf)
        _submit(run)

    def drain(self):
        """Until every other thread has ended."""
        self.pause(lambda: len(self._paused) == 1)

    def _pass_on(self):
        while not (
            ready := [it for it, (ok, at) in self._paused.items() if ok() or at <= self.time]
        ):
            self.time = min(at for _, at in self._paused.values())
            assert self.time < 1e6, "the run never comes to rest"
        baton = self._chance.choice(ready)
        del self._paused[baton]
        baton.release()

    @contextmanager
    def in_charge(self):
        time = SimpleNamespace(sleep=self.sleep, monotonic=self._timestamp)
        with ExitStack() as stack:
            stack.enter_context(patch.object(threads, "submit", self.submit))
            stack.enter_context(patch.object(setbacks, "_chance", self._chance.random))
            stack.enter_context(patch.object(sync_driver, "SimpleQueue", lambda: _Inbox(self)))
            for module in (answering, closing, effect_calls, execution, steering, sync_driver):
                stack.enter_context(patch.object(module, "time", time))
            yield


class _Inbox(deque):
    def __init__(self, scheduler):
        self._scheduler = scheduler

    put, qsize = deque.append, deque.__len__

    def get(self, timeout=None):
        self._scheduler.pause(self.qsize, None if timeout is None else max(timeout, 1e-6))
        if not self:
            raise Empty
        return self.popleft()


_submit = threads.submit
