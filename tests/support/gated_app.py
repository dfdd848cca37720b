"""An APP whose middle task waits until the file `gate` exists. Each task notes itself in `log`."""

import os
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from towpath import DAG, Engine, get_runtime, retry_policy


@dataclass
class Parcel:
    weight: int


def note():
    with open("log", "a") as log:
        log.write(f"{get_runtime().task}\n")


flow = DAG(name="gated")


@flow.task
def first():
    note()
    return Parcel(1)


@flow.task
def middle(first):
    note()
    while not Path("gate").exists():
        time.sleep(0.005)
    return os.getpid() if first == Parcel(1) else None


@flow.task
def last(middle):
    note()
    return middle


poison, stubborn = DAG(name="poison"), DAG(name="stubborn")


@poison.task
def die():
    note()
    os.kill(os.getpid(), signal.SIGKILL)


@stubborn.task(retry_policy=retry_policy(max_retries=2, base_delay=0))
def fail_or_die():
    if get_runtime().attempt == 3:
        die()
    note()
    raise ConnectionError("down")


if __name__ == "__main__":
    with Engine(".towpath/runs.db", lease=sys.argv[1]) as engine:
        print(engine.run(flow, id="run").result["last"])
