"""Flows whose code kills its process, and a service manager that starts workers until one lives.

Each kind of code notes its calls in the file `calls`, in the present folder.
"""

import os
import signal
import sys
import time
from pathlib import Path
from typing import Annotated, TypedDict

from towpath import DAG, Engine, StateGraph, Task, effect, get_runtime, interrupt

MOST_DEATHS = 40


def note(what):
    with open("calls", "a") as calls:
        calls.write(f"{what}\n")


def killer(name, seconds=0.0):
    def kill(*_):
        if not Path("mended").exists():
            note(name)
            time.sleep(seconds)
            os.kill(os.getpid(), signal.SIGKILL)

    return kill


def bystander(*_):
    """It is in flight at each crash, and ends only if it has the process to itself for a while."""
    note("bystander")
    time.sleep(0.8)
    return "done"


def lost():
    raise TimeoutError


def fail(*_):
    raise ValueError("broken")


upload = effect(killer("upload"), name="upload", idempotent=True, compensate=lambda result: None)
charge = effect(lost, name="charge", reconcile=killer("reconcile"))
book = effect(lambda n: n, name="book", compensate=killer("unbook", 0.1))
reserve = effect(lambda: 1, name="reserve", compensate=lambda result: note("release"))


def deadly_reducer(old, new):
    if new:
        killer("reducer")()
    return old + new


class Deadly(TypedDict):
    log: Annotated[list, deadly_reducer]


def item(n):
    return killer("item", 0.1)() if n == 1 else bystander()


def items(function):
    return [Task("n", lambda: [0, 1, 2]), Task("item", function, depends_on="n", for_each="n")]


def slow_to_stop():
    note("undoing")
    while not Path("mended").exists():
        time.sleep(0.01)


def dies_at_first(times):
    """Once it has lived, it queues another run."""

    def task():
        if get_runtime().attempt <= times:
            os.kill(os.getpid(), signal.SIGKILL)
        with Engine(sys.argv[1]) as engine:
            engine.submit(FLOWS["newcomer"])

    return task


def outlasts(*_):
    bystander()
    note("outlasted")


def waits_for_newcomer():
    while "newcomer" not in Path("calls").read_text():
        time.sleep(0.01)


hold = effect(lambda: 1, name="hold", compensate=lambda result: slow_to_stop())
echo = DAG([Task("echo", lambda x: x)], name="echo")
tolerant = DAG([Task("in", killer("task"), optional=True)], name="tolerant")

FLOWS = {
    flow_name: DAG(tasks, name=flow_name)
    for flow_name, tasks in {
        "healthy": [Task("a", bystander)],
        "task": [Task("a", killer("task", 0.1))],
        "repeated effect": [Task("a", lambda: (reserve(), upload()))],
        "reconcile": [Task("a", lambda: (reserve(), charge()))],
        "compensation": [Task("a", lambda: (reserve(), book(1), fail()))],
        "two compensations": [Task("a", lambda: (reserve(), book(1), book(2), fail()))],
        "siblings": [Task("a", killer("task", 0.1), optional=True), Task("b", bystander)],
        "items": items(item),
        "nested": [
            Task("a", DAG([Task("in", killer("task", 0.1))], name="inner a"), optional=True),
            Task("b", DAG([Task("in", bystander)], name="inner b")),
        ],
        "newcomer": [Task("a", lambda: note("newcomer"))],
        "held back": [Task("a", outlasts), Task("b", dies_at_first(4))],
        "held back by a flow": [
            Task("a", outlasts),
            Task("b", lambda: DAG([Task("in", dies_at_first(3))], name="inner").invoke()),
        ],
        "goes on": [
            Task("a", killer("task"), optional=True),
            Task("b", dies_at_first(0), after="a", join="always"),
            Task("c", waits_for_newcomer, after="b", timeout=30),
        ],
        "new input": [Task("a", lambda: (echo.invoke({"x": os.getpid()}), killer("task")()))],
        "called": [Task("a", lambda: tolerant.invoke())],
        "condition": [Task("a", lambda: 1), Task("b", print, depends_on="a", when=killer("when"))],
        "deadly cleaning": [
            Task("a", lambda: interrupt("?")),
            Task("b", print, depends_on="a", join="always", when=killer("when")),
        ],
        "nested condition": [
            Task("a", DAG([Task("in", print, when=killer("when", 0.1))], name="c"), optional=True),
            Task("b", bystander),
        ],
        "two inside": [
            Task("a", DAG([Task(it, killer("task"), optional=True) for it in "xy"], name="two"))
        ],
        "slow undo": [Task("a", lambda: (hold(), fail()))],
    }.items()
}
slow_undo = FLOWS["slow undo"]  # For `towpath worker`.
FLOWS["reducer"] = (
    StateGraph(Deadly).add_node("a", lambda state: {}).set_entry_point("a").compile(name="reducer")
)


def worker_dies(db):
    if not (pid := os.fork()):
        Engine(db, flows=FLOWS.values()).work(until_idle=True)
        os._exit(0)
    return os.waitpid(pid, 0)[1] != 0


if __name__ == "__main__":
    print(next(deaths for deaths in range(MOST_DEATHS) if not worker_dies(sys.argv[1])))
