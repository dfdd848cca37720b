"""A forked child can use what it inherits, and leaves its parent's leases and threads alone."""

import multiprocessing
import os

import pytest

from towpath import DAG, Engine, Task
from towpath.journal.leases import LeaseManager
from towpath.journal.open import open_journal

pytestmark = pytest.mark.parametrize("location", ["sqlite", "postgres"], indirect=True)


def exit_code_of(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join(60)
    return child.exitcode


def test_a_child_runs_flows_on_the_engine_of_the_task_that_forked_it(location):
    async def pid():
        return os.getpid()

    inner = DAG([Task("async", pid), Task("sync", os.getpid), Task("other", os.getpid)], name="in")

    def fork():
        return exit_code_of(lambda: engine.run(inner, id="child").result)

    with Engine(location) as engine:
        engine.run(inner, id="parent")  # It leaves idle threads and an event loop behind.
        assert engine.run(DAG([Task("fork", fork)], name="out")).result == {"fork": 0}
        assert os.getpid() not in engine.get("child").result.values()
        assert engine.verify() == []


def test_a_child_neither_takes_nor_releases_its_parents_lease(location):
    def in_child():
        assert leases.acquire("t", reader="ada") is None
        leases.release(lease)

    leases = LeaseManager(open_journal(location))
    with leases.holding("t") as lease, leases.preemptible(lease, "ada", lambda: None):
        assert exit_code_of(in_child) == 0
        assert leases.live_ownership("t").owner == lease.owner
    leases.journal.close()
