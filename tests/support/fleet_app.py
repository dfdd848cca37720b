"""The flow of `fleet.py`. Each task and each charge leaves a line in a file."""

import os
import time

from towpath import DAG, NOT_DONE, Task, effect, get_runtime, interrupt, sleep


def note(file, line):
    with open(file, "a") as log:
        log.write(f"{line}\n")


def find_charge(key):
    with open("charges") as charges:
        return key if f"{key}\n" in charges else NOT_DONE


@effect(reconcile=find_charge)
def charge():
    note("charges", key := get_runtime().idempotency_key)
    return key


def step(work=lambda n: time.sleep(0.05)):
    def task(n):
        runtime = get_runtime()
        note(
            "starts",
            f"{runtime.run_id} {runtime.task} {runtime.attempt} {os.getpid()} {time.time()}",
        )
        work(n)

    return task


def wait(n):
    if n % 10 == 1:
        sleep(0.2)
    elif n % 10 == 2:
        interrupt("go on?")
    while n < 0 and get_runtime().attempt == 1:
        time.sleep(1)


flow = DAG(
    [
        Task("first", step()),
        Task("pay", step(lambda n: charge()), after="first"),
        Task("wait", step(wait), after="pay"),
        Task("last", step(), after="wait"),
    ],
    name="fleet",
)
