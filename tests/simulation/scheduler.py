"""Threads that run one at a time, in an order that a seed decides, on a clock that jumps."""

import math
import threading
from collections import deque
from contextlib import contextmanager
from queue import Empty

from towpath.journal.clock import SystemClock
from towpath.journal.scheduler import Scheduler as RealScheduler
from towpath.journal.scheduler import current_scheduler


class Scheduler(SystemClock, RealScheduler):
    def __init__(self, chance):
        self.time = 0.0
        self._chance = chance
        self._paused = {}  # By each thread's baton: what it waits for, and until when.

    def _timestamp(self):
        return self.time

    _ticks = monotonic = _timestamp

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
            current_scheduler.set(self)
            try:
                job()
            finally:
                current_scheduler.set(RealScheduler())
                self._pass_on()

        baton = threading.Lock()
        baton.acquire()
        self._paused[baton] = (lambda: True, math.inf)
        super().submit(run)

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

    def new_queue(self):
        return _Inbox(self)

    def random(self):
        return self._chance.random()

    @contextmanager
    def in_charge(self):
        token = current_scheduler.set(self)
        try:
            yield
        finally:
            current_scheduler.reset(token)


class _Inbox(deque):
    def __init__(self, scheduler):
        self._scheduler = scheduler

    put, qsize = deque.append, deque.__len__

    def get(self, timeout=None):
        self._scheduler.pause(self.qsize, None if timeout is None else max(timeout, 1e-6))
        if not self:
            raise Empty
        return self.popleft()
