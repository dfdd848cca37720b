"""Workers under kills, freezes and restarts; and what an idle worker costs.

    python benchmarks/fleet.py [RUNS]

It needs PostgreSQL and Temporal on PATH, as the tests do.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.fleet import Fleet
from support.processes import TOWPATH
from support.servers import Postgres, Temporal

from towpath import DAG, Engine, Task, sleep

LEASE = 3

flow = DAG([Task("a", lambda nap=0: sleep(nap) and None)], name="idle")


def harm(name, fleet, runs, restarts=()):
    with fleet:
        fleet.finish(runs, turns=max(runs // 25, 3), restarts=restarts)
        kinds = ("kills", "freezes", "restarts", "tasks cut off", "charges doubled")
        counts = [fleet.harm[it] for it in kinds]
        times = [
            max(fleet.time_to_take_over(how, f"{how}{n}") for n in range(10))
            for how in ("kill", "freeze")
        ]
    cells = [name, runs, *counts, *(f"{seconds:.1f} s" for seconds in times)]
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def usage_of(pid):
    """Seconds of CPU, threads and megabytes, from Linux's /proc."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    seconds = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    return seconds, int(fields[17]), int(fields[21]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def idle(name, db, waiting):
    command = [*TOWPATH, "worker", __file__, "--db", db]
    with Engine(db) as engine:
        for _ in range(waiting):
            engine.run(flow, {"nap": "30d"})
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as worker:
            try:
                time.sleep(5)
                before = usage_of(worker.pid)[0]
                time.sleep(10)
                seconds, threads, megabytes = usage_of(worker.pid)
                delays = [time_to_start(engine) for _ in range(30)]
            finally:
                worker.terminate()
    cells = [f"{(seconds - before) / 10:.1%}", threads, f"{megabytes:.0f} MB"]
    cells += [f"{1000 * it(delays):.0f} ms" for it in (statistics.median, max)]
    print(f"| {name} | {waiting:,} | {' | '.join(map(str, cells))} |")


def time_to_start(engine):
    time.sleep(0.13)
    run = engine.submit(flow).wait(10)
    return (run.tasks[0].history[0].started_at - run.created_at).total_seconds()


def main(runs):
    with ExitStack() as stack:
        postgres, temporal = stack.enter_context(Postgres()), stack.enter_context(Temporal())
        local, cluster = (
            Path(stack.enter_context(tempfile.TemporaryDirectory())) for _ in range(2)
        )
        print(
            "| Workers | Runs | Kills | Freezes | Restarts | "
            "Tasks cut off | Charges doubled | After a kill | After a freeze |"
        )
        print("|---" * 9 + "|")
        harm("4, on SQLite", Fleet(local, local / "runs.db", 4, LEASE), runs)
        on_temporal = Fleet(cluster, postgres.new_url(), 3, LEASE, "--temporal", temporal.address)
        harm("3, on Temporal and PostgreSQL", on_temporal, runs, [postgres, temporal])
        print("\n| Idle on | Waiting runs | CPU | Threads | Memory | To start a run | At worst |")
        print("|---" * 7 + "|")
        idle("PostgreSQL", postgres.new_url(), 0)
        for waiting in (0, 200 * runs):
            idle("SQLite", str(local / f"{waiting}.db"), waiting)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 500)
