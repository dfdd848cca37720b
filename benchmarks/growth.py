"""Time each workload at two sizes, ten times apart. Linear cost gives a ratio near 10."""

import gc
import operator
import time
from typing import Annotated, TypedDict

from towpath import DAG, END, START, Engine, InMemorySaver, Send, StateGraph, Task

ROUNDS = 3


class State(TypedDict):
    count: int
    items: Annotated[list, operator.add]


def chain_of(size):
    later = (Task(f"t{n}", lambda x: x + 1, depends_on=f"t{n - 1}") for n in range(1, size))
    return DAG([Task("t0", lambda: 1), *later])


def chain(size):
    return chain_of(size).invoke()[f"t{size - 1}"]


def recorded_chain(size):
    return Engine(":memory:").run(chain_of(size)).result[f"t{size - 1}"]


def for_each(size):
    tasks = [Task("items", lambda: range(size)), Task("each", lambda n: n, for_each="items")]
    return len(Engine(":memory:").run(DAG(tasks)).result["each"])


def sends(size):
    builder = StateGraph(State).add_node("item", lambda n: {"items": [n]})
    builder.add_conditional_edges(START, lambda state: [Send("item", n) for n in range(size)])
    return len(builder.compile().invoke({})["items"])


def recorded_loop(size):
    builder = StateGraph(State).add_node("step", lambda state: {"count": state["count"] + 1})
    builder.add_edge(START, "step")
    builder.add_conditional_edges("step", lambda state: "step" if state["count"] < size else END)
    config = {"configurable": {"thread_id": "1"}, "recursion_limit": size + 1}
    return builder.compile(InMemorySaver()).invoke({"count": 0}, config)["count"]


WORKLOADS = {
    "Build and run a chain, no journal": (chain, 100_000),
    "The same, in-memory journal": (recorded_chain, 100_000),
    "for_each, in-memory journal": (for_each, 100_000),
    "Sends into a list reducer, no journal": (sends, 100_000),
    "One-node loop, in-memory journal": (recorded_loop, 100_000),
}


def timed(workload, size):
    gc.collect()
    began = time.perf_counter()
    assert workload(size) == size
    return time.perf_counter() - began


def main():
    print(f"Best of {ROUNDS} rounds\n")
    print("| Workload | Tasks | Time | A tenth of the tasks | Ratio |\n|---|---|---|---|---|")
    for name, (workload, size) in WORKLOADS.items():
        rounds = [(timed(workload, size), timed(workload, size // 10)) for _ in range(ROUNDS)]
        large, small = map(min, zip(*rounds, strict=True))
        cells = f"{size:,} | {large:.2f} s | {small:.2f} s | {large / small:.1f}×"
        print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
