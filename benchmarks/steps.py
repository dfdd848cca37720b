"""Time a step on Towpath and on LangGraph, turn by turn, and weigh what each stores."""

import asyncio
import importlib
import operator
import os
import platform
import sqlite3
import statistics
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, TypedDict

os.environ["LANGSMITH_TRACING"] = "false"

ENGINES = ("towpath.langgraph", "langgraph")
ROUNDS = 5
LOOP_STEPS, APPEND_STEPS, ITEM_BYTES = 2000, 500, 1000


class Counter(TypedDict):
    count: int


class Log(TypedDict):
    items: Annotated[list[str], operator.add]


def count(state):
    return {"count": state["count"] + 1}


async def count_async(state):
    return {"count": state["count"] + 1}


def count_again(state):
    return "step" if state["count"] < LOOP_STEPS else "__end__"


async def count_again_async(state):
    return count_again(state)


def append(state):
    return {"items": [os.urandom(ITEM_BYTES // 2).hex()]}


def append_again(state):
    return "step" if len(state["items"]) < APPEND_STEPS else "__end__"


def loop_graph(engine, schema, node, router, saver):
    builder = importlib.import_module(f"{engine}.graph").StateGraph(schema)
    builder.add_node("step", node).add_edge("__start__", "step")
    return builder.add_conditional_edges("step", router).compile(checkpointer=saver)


@contextmanager
def saver_of(engine, store, folder):
    if store == "sqlite":
        saver = importlib.import_module(f"{engine}.checkpoint.sqlite").SqliteSaver
        with saver.from_conn_string(str(folder / "runs.db")) as opened:
            yield opened
    elif store == "memory":
        yield importlib.import_module(f"{engine}.checkpoint.memory").InMemorySaver()
    else:
        yield None


def timed(graph, input, is_async=False):
    config = {"configurable": {"thread_id": "1"}}
    options = {"durability": "sync"} if graph.checkpointer else {}
    began = time.perf_counter()
    if is_async:
        result = asyncio.run(graph.ainvoke(input, config, **options))
    else:
        result = graph.invoke(input, config, **options)
    return time.perf_counter() - began, result


def loop(engine, folder, store=None, is_async=False):
    node, router = (count_async, count_again_async) if is_async else (count, count_again)
    with saver_of(engine, store, folder) as saver:
        graph = loop_graph(engine, Counter, node, router, saver)
        seconds, result = timed(graph, {"count": 0}, is_async)
    assert result == {"count": LOOP_STEPS}
    return seconds / LOOP_STEPS * 1e6


def appends(engine, folder):
    with saver_of(engine, "sqlite", folder) as saver:
        graph = loop_graph(engine, Log, append, append_again, saver)
        seconds, result = timed(graph, {"items": []})
    assert len(result["items"]) == APPEND_STEPS
    return seconds / APPEND_STEPS * 1e6


def stored(engine, folder):
    appends(engine, folder)
    return sum(file.stat().st_size for file in folder.iterdir()) / (APPEND_STEPS * ITEM_BYTES)


def bare_commit(folder):
    db = sqlite3.connect(folder / "bare.db", isolation_level=None)
    db.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; CREATE TABLE t (x)")
    began = time.perf_counter()
    for step in range(LOOP_STEPS):
        db.execute("INSERT INTO t VALUES (?)", (step,))
    seconds = time.perf_counter() - began
    db.close()
    return seconds / LOOP_STEPS * 1e6


def in_new_folder(measure):
    # Beside the checkout, because the system's temporary folder may be in memory.
    with tempfile.TemporaryDirectory(dir=Path(__file__).parent) as folder:
        return measure(Path(folder))


WORKLOADS = {
    "One-node loop, no journal": (loop, {}, "µs"),
    "The same, async": (loop, {"is_async": True}, "µs"),
    "The same, in-memory journal": (loop, {"store": "memory"}, "µs"),
    "The same, SQLite": (loop, {"store": "sqlite"}, "µs"),
    "Appending 1 KB a step, SQLite": (appends, {}, "µs"),
    "Bytes stored by that run": (stored, {}, "× the payload"),
}


def main():
    print(f"Python {platform.python_version()}, LangGraph {version('langgraph')}, ", end="")
    print(f"{os.cpu_count()} cores, median of {ROUNDS} rounds\n")
    print("| Workload | Towpath | LangGraph | Ratio |\n|---|---|---|---|")
    for name, (workload, options, unit) in WORKLOADS.items():
        rounds = [
            [in_new_folder(partial(workload, engine, **options)) for engine in ENGINES]
            for _ in range(ROUNDS)
        ]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        ratio = statistics.median(peer / own for own, peer in rounds)
        print(f"| {name} | {ours:,.1f} {unit} | {theirs:,.0f} {unit} | {ratio:.1f}× |", flush=True)
    bare = statistics.median(in_new_folder(bare_commit) for _ in range(ROUNDS))
    print(f"\nA bare synced commit takes {bare:,.0f} µs.")


if __name__ == "__main__":
    main()
