"""Compare this checkout with a commit: `python benchmarks/against.py COMMIT [WORD...]`.

Each has a process of its own, and the two run every workload in turn, so that a slow spell of the
machine hits both. Words pick the workloads that have them in their names.
"""

import compileall
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from statistics import median

import graph_workloads as graphs
from folders import in_new_folder
from graph_workloads import TOWPATH

ROOT = Path(__file__).parents[1]
ROUNDS = 15
RUNS = 100


def durable_runs(package, folder):
    """Microseconds for an `invoke` of two nodes, each on a new thread."""
    builder = graphs.builder_of(package, graphs.Counter).add_edge("__start__", "a")
    with graphs.saver_of(package, "sqlite", folder) as saver:
        graph = builder.add_sequence([("a", graphs.count), ("b", graphs.count)]).compile(saver)
        configs = [{"configurable": {"thread_id": str(n)}} for n in range(RUNS)]
        micros, results = graphs.timed(
            lambda: [graph.invoke({"count": 0}, it) for it in configs], RUNS
        )
    assert results == [{"count": 2}] * RUNS
    return micros


def worked_runs(package, folder):
    """Microseconds for a DAG of five tasks to be submitted and then run by a worker."""
    from towpath import DAG, Engine, Task

    tasks = [Task(f"t{n}", lambda: 1, after=[f"t{n - 1}"] if n else []) for n in range(5)]
    with Engine(folder / "runs.db") as engine:

        def work(flow):
            runs = [engine.submit(flow) for _ in range(RUNS)]
            engine.work(until_idle=True)
            return runs

        micros, runs = graphs.timed(partial(work, DAG(tasks, name="chain")), RUNS)
        assert {run.status for run in runs} == {"succeeded"}
    return micros


WORKLOADS = {
    "Loop, no journal": graphs.loop,
    "Loop, async": partial(graphs.loop, is_async=True),
    "Loop, pydantic state": graphs.checked_loop,
    "Chain of 500 nodes": graphs.chain,
    "300 runs of 5 nodes": graphs.short_runs,
    "1,000 async Sends": graphs.sends,
    "Loop, in-memory journal": partial(graphs.loop, store="memory"),
    "Loop, SQLite": partial(graphs.loop, store="sqlite"),
    "500 appends of 1 KB, SQLite": graphs.appends,
    "Runs of 2 nodes, SQLite": durable_runs,
    "Runs of 5 tasks in a worker, SQLite": worked_runs,
    "Importing StateGraph": graphs.importing,
}


def serve():
    """Answer each workload's name on standard input with one measurement."""
    for name in sys.stdin:
        print(in_new_folder(partial(WORKLOADS[name.strip()], TOWPATH)), flush=True)


def started_on(source):
    compileall.compile_dir(source, quiet=1)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = os.environ | {"PYTHONPATH": str(source)}
    return subprocess.Popen([sys.executable, __file__], env=environment, **pipes)


def measure(child, name):
    print(name, file=child.stdin, flush=True)
    return float(child.stdout.readline())


def compare(commit, words, folder):
    archive = subprocess.check_output(["git", "archive", commit, "src"], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    print(f"| Workload | {commit} | This checkout | Ratio |\n|---|---|---|---|")
    with started_on(folder / "src") as old, started_on(ROOT / "src") as new:
        for name in (it for it in WORKLOADS if not words or any(word in it for word in words)):
            _, *rounds = ((measure(old, name), measure(new, name)) for _ in range(ROUNDS + 1))
            before, after = map(median, zip(*rounds, strict=True))
            ratio = median(after / before for before, after in rounds)
            print(f"| {name} | {before:,.1f} | {after:,.1f} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    if commit := sys.argv[1:2]:
        in_new_folder(partial(compare, *commit, sys.argv[2:]))
    else:
        serve()
