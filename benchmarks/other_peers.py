"""The loops of `graph_workloads.py` as Apache Burr and DBOS write them, and a bare commit."""

import sqlite3
from contextlib import closing, contextmanager

from burr.core import ApplicationBuilder, State, action, default, expr
from dbos import DBOS
from graph_workloads import APPEND_STEPS, LOOP_STEPS, new_item, timed


@action(reads=["count"], writes=["count"])
def step(state: State) -> State:
    return state.update(count=state["count"] + 1)


@action(reads=[], writes=[])
def done(state: State) -> State:
    return state


def burr_loop(folder):
    moves = [("step", "step", expr(f"count < {LOOP_STEPS}")), ("step", "done", default)]
    builder = ApplicationBuilder().with_actions(step=step, done=done).with_transitions(*moves)
    app = builder.with_state(count=0).with_entrypoint("step").build()
    micros, (_, _, state) = timed(lambda: app.run(halt_after=["done"]), LOOP_STEPS)
    assert state["count"] == LOOP_STEPS
    return micros


@DBOS.step()
def add_one(count):
    return count + 1


@DBOS.step()
def make_item():
    return new_item()


@DBOS.workflow()
def counting():
    count = 0
    while count < LOOP_STEPS:
        count = add_one(count)
    return count


@DBOS.workflow()
def appending():
    return len({make_item() for _ in range(APPEND_STEPS)})


@contextmanager
def dbos_in(folder):
    DBOS(
        config={
            "name": "bench",
            "system_database_url": f"sqlite:///{folder / 'runs.db'}",
            "log_level": "ERROR",
            "enable_otlp": False,
        }
    )
    DBOS.launch()
    try:
        yield
    finally:
        DBOS.destroy()


def dbos_loop(folder, workflow=counting, steps=LOOP_STEPS):
    with dbos_in(folder):
        micros, result = timed(workflow, steps)
    assert result == steps
    return micros


def dbos_appends(folder):
    return dbos_loop(folder, appending, APPEND_STEPS)


def bare_commit(folder):
    """One small row, synced, with the log as short as Towpath keeps it."""
    with closing(sqlite3.connect(folder / "bare.db", isolation_level=None)) as db:
        db.executescript(
            "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA wal_autocheckpoint=100; "
            "CREATE TABLE t (x)"
        )
        rows = [(number,) for number in range(LOOP_STEPS)]
        return timed(
            lambda: [db.execute("INSERT INTO t VALUES (?)", row) for row in rows], LOOP_STEPS
        )[0]
