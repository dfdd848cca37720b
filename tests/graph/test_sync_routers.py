"""A sync router after an async node runs on the event loop only if it cannot block."""

import asyncio
import sys
import threading
import time
from typing import Any, TypedDict

import pytest
from support.graphs import graph_of

from towpath import END

STEPS = 8


class State(TypedDict, total=False):
    n: int
    value: Any


async def count(state):
    return {"n": state["n"] + 1}


def loop_of(router, node=count):
    return graph_of(">a", schema=State, a=node).add_conditional_edges("a", router).compile()


def compiled(source, **names):
    """Return the function that the source gives or names `router`, with these as its globals."""
    exec(source if "def " in source else f"router = {source}", names)
    return names["router"]


def calls_on_the_loop(router, node=count, **input):
    """Run a loop of `STEPS` steps, and count the router's calls that the event loop has made."""
    calls = []

    def watch(frame, event, argument):
        if event == "call" and frame.f_code.co_filename == "<string>":
            calls.append(frame.f_code is router.__code__)

    async def run():
        sys.setprofile(watch)  # It watches this thread alone.
        try:
            return await graph.ainvoke({"n": 0, **input})
        finally:
            sys.setprofile(None)

    graph = loop_of(router, node)
    assert asyncio.run(run())["n"] == STEPS
    return sum(calls)


class Spy(int):
    """A number that notes the threads on which it is compared."""

    def __init__(self, value):
        self.threads = set()

    def _compared(self, other):
        self.threads.add(threading.current_thread())
        return NotImplemented

    __eq__ = __lt__ = __gt__ = _compared
    __hash__ = int.__hash__


def test_a_router_that_blocks_only_on_a_late_call_leaves_the_loop_free():
    asked, answered = threading.Event(), threading.Event()

    def router(state):
        if state["n"] < STEPS:
            return "a"
        asked.set()
        assert answered.wait(30), "The event loop has stood still."
        return END

    async def run():
        running = asyncio.create_task(loop_of(router).ainvoke({"n": 0}))
        await asyncio.to_thread(asked.wait, 30)
        answered.set()
        return await running

    assert asyncio.run(run()) == {"n": STEPS}


def test_a_router_may_run_an_async_flow_at_every_call():
    inner = graph_of(">a", schema=State, a=count).compile()
    graph = loop_of(lambda state: END if inner.invoke(state)["n"] > STEPS else "a")
    assert asyncio.run(graph.ainvoke({"n": 0})) == {"n": STEPS}


@pytest.mark.parametrize(
    "source",
    [
        'lambda s: END if s["n"] >= limit else "a"',
        'lambda s, last=8: "a" if 0 < s["n"] < last else END',
        '(lambda last: lambda s: "a" if s["n"] + 1 <= last else END)(8)',
        'lambda s: ["a"] if s.get("n", 0) - limit else []',
        'lambda s: "a" if s["n"] < len(s["value"]) else END',
        'lambda s: "a" if s["n"] < len(s.get("value", [])) else END',
        'lambda s: END if not s["value"] or s["n"] in (8, 9) else "a"',
        'lambda s: END if "other" in s or s.get("value") is None or s["n"] in {8, 9} else "a"',
        'def router(s):\n n = s["n"]\n if n == limit:\n  return END\n return "a"',
    ],
)
def test_a_plain_router_needs_no_thread(source):
    router = compiled(source, END=END, limit=STEPS)
    assert calls_on_the_loop(router, value=[object()] * STEPS) == STEPS


@pytest.mark.parametrize(
    "source",
    [
        'lambda s: time.sleep(0) or (END if s["n"] >= 8 else "a")',
        'lambda s: END if abs(s["n"]) >= 8 else "a"',
        'lambda s: END if s["n"].real >= 8 else "a"',
        'lambda s: END if 2 ** s["n"] >= 256 else "a"',
        'lambda s: END if s[key] >= 8 else "a"',
        'lambda s: END if s["n"] >= 8 and s == s else "a"',
        'lambda s: END if s["n"] >= 8 or 0 in s["value"] else "a"',
        'lambda s: END if s["n"] >= 8 or s["value"][0] == 0 else "a"',
        'lambda s: END if s["n"] >= 8 or (s["value"] or 0) == [0] else "a"',
        'lambda s: END if (s if s["n"] else s)["n"] >= 8 else "a"',
        'lambda s: END if s["n"] >= 8 or len(s["value"]) and s["value"] == [0] else "a"',
        'lambda s: END if s["n"] in limits else "a"',
        'lambda s, last=limits: END if s["n"] in last else "a"',
        '(lambda last: lambda s: END if s["n"] in last else "a")(limits)',
        'lambda s, *, last=8: END if s["n"] >= last else "a"',
        'len = max\ndef router(s): return END if s["n"] >= 8 or len(s["value"]) < 0 else "a"',
        'def router(s):\n while s["n"] < 0:\n  pass\n return END if s["n"] >= 8 else "a"',
        'def router(s):\n import time\n return END if s["n"] >= 8 else "a"',
        'def router(s):\n s = s["n"]\n return END if s >= 8 else "a"',
    ],
)
def test_any_other_router_gets_a_thread(source):
    router = compiled(source, END=END, time=time, key="n", limits=[STEPS])
    assert calls_on_the_loop(router, value=[1]) == 0


def test_a_value_whose_comparison_runs_code_is_compared_on_a_thread():
    spy = Spy(STEPS)

    async def node(state):
        return {"n": state["n"] + 1, "value": spy if state["n"] == 5 else STEPS}

    router = compiled('lambda s: "a" if s["n"] < s["value"] else END', END=END)
    assert calls_on_the_loop(router, node) == STEPS - 1
    assert spy.threads and threading.current_thread() not in spy.threads


@pytest.mark.parametrize("place", ["global", "closure", "default", "code"])
def test_a_router_goes_back_to_a_thread_when_something_is_rebound(place):
    source = "(lambda cell: lambda s, default=8: {})(8)".format
    router = compiled(
        source('"a" if s["n"] < limit and s["n"] < cell and s["n"] < default else END'),
        END=END,
        limit=STEPS,
        spy=(spy := Spy(STEPS)),
    )

    async def node(state):
        if state["n"] == 5 and place == "global":
            router.__globals__["limit"] = spy
        elif state["n"] == 5 and place == "closure":
            router.__closure__[0].cell_contents = spy
        elif state["n"] == 5 and place == "default":
            router.__defaults__ = (spy,)
        elif state["n"] == 5:
            router.__code__ = compiled(source('"a" if cell and s["n"] < spy else END')).__code__
        return {"n": state["n"] + 1}

    assert calls_on_the_loop(router, node) == 5
    assert spy.threads and threading.current_thread() not in spy.threads


def test_a_router_on_the_loop_sees_a_global_that_is_rebound():
    router = compiled('lambda s: END if s["n"] >= limit else "a"', END=END, limit=100)

    async def node(state):
        router.__globals__["limit"] = STEPS if state["n"] > 5 else 100
        return {"n": state["n"] + 1}

    assert calls_on_the_loop(router, node) == STEPS
