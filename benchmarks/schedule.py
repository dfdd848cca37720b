"""Run recorded task graphs twice, with scaled sleeps, and compare each run with a lower bound.

It takes a folder of JSON files, each as {"tasks": [{"id": ..., "after": [...], "seconds": ...}]}.
"""

import json
import sys
import time
from functools import partial
from pathlib import Path

from folders import in_new_folder

from towpath import DAG, Engine, Task

SLOTS, BOUND_SECONDS = 8, 10.0


def sleeper(seconds):
    return lambda: time.sleep(seconds)


def dag_of(tasks, scale):
    made = (Task(it["id"], sleeper(it["seconds"] * scale), after=it["after"]) for it in tasks)
    return DAG(made, name="trace", max_concurrency=SLOTS)


def two_runs(tasks, folder):
    times = {task["id"]: task["seconds"] for task in tasks}
    longest = sum(times[name] for name in dag_of(tasks, 1).critical_path(durations=times))
    flow = dag_of(tasks, BOUND_SECONDS / max(longest, sum(times.values()) / SLOTS))
    ratios = []
    for _ in range(2):
        with Engine(folder / "runs.db") as engine:
            began = time.perf_counter()
            assert len(engine.run(flow).result) == len(tasks)
            ratios.append((time.perf_counter() - began) / BOUND_SECONDS)
    return ratios


def main(folder):
    files = sorted(Path(folder).glob("*.json")) if folder else []
    if not files:
        print("The schedule is left out: name a folder of traces, as in `make bench TRACES=...`.")
        return
    print("| Trace | Tasks | First run | Second run |\n|---|---|---|---|")
    for file in files:
        tasks = json.loads(file.read_text())["tasks"]
        first, second = in_new_folder(partial(two_runs, tasks))
        print(f"| {file.stem} | {len(tasks)} | {first:.2f} | {second:.2f} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "")
