"""A stream that is closed, cancelled or left stops its run and frees its thread."""

import asyncio
import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.graphs import THREAD, asks, graph_of, saved
from support.processes import wait_until

from towpath import DAG, Command, Engine, LeaseLostError, SqliteSaver, Task, get_stream_writer
from towpath.journal import leases
from towpath.runtime.opening import thread as thread_session


@pytest.fixture(autouse=True)
def no_waiting_for_a_thread(monkeypatch):
    monkeypatch.setattr(thread_session, "THREAD_WAIT_SECONDS", 0)


def with_a_deep_node_that_hangs(saver, ends):
    async def hangs(state, writer):
        try:
            writer("begun")
            await (asyncio.sleep(0) if ends else asyncio.Event().wait())
        finally:
            ends.append(1)

    inner = graph_of(">x", "x>h", h=hangs).compile()
    return graph_of(">m", "m>z", m=graph_of(">i", i=inner).compile()).compile(saver)


@pytest.mark.parametrize("how", ["close", "aclose", "cancel"])
def test_stopping_reaches_descendants_and_leaves_the_run_resumable(how, location):
    ends = []
    graph = with_a_deep_node_that_hangs(SqliteSaver(location), ends)
    options = {"stream_mode": "custom", "subgraphs": True}

    async def stop():
        chunks = graph.astream({}, THREAD, **options)
        await anext(chunks)
        if how == "aclose":
            return await chunks.aclose()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(chunks), 0.01)
        return None

    if how == "close":
        chunks = graph.stream({}, THREAD, **options)
        next(chunks)
        chunks.close()
    else:
        asyncio.run(stop())
    wait_until(lambda: ends)
    assert graph.get_state(THREAD).next == ("m",)
    assert graph.invoke(None, THREAD) == {"log": ["x", "z"]}


def test_a_stream_that_was_left_gives_way_to_its_reader_and_runs_nothing_more(location):
    ran = []
    graph = graph_of(">a", "a>b", b=lambda state: ran.append(1)).compile(SqliteSaver(location))
    left = graph.stream({}, THREAD)
    next(left)
    assert graph.invoke({}, THREAD) == {"log": ["a", "a"]}
    with pytest.raises(LeaseLostError, match="was not being read"):
        next(left)
    assert ran == [1]


def test_a_stream_that_was_left_gives_way_to_others_after_a_moment(monkeypatch):
    monkeypatch.setattr(leases, "PREEMPTION_SECONDS", 0)
    graph = saved(graph_of(">a", "a>b"))
    left = graph.stream({}, THREAD)
    next(left)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(graph.invoke, None, THREAD).result() == {"log": ["a", "b"]}


def test_a_slow_reader_keeps_a_thread_that_nobody_else_wants(monkeypatch, db):
    monkeypatch.setattr(leases, "PREEMPTION_SECONDS", 0)
    graph = graph_of(">a", "a>b").compile(SqliteSaver(db))
    for chunk in graph.stream({}, THREAD):
        assert Engine(db).runs()[0].state["log"][-1] in chunk  # It was recorded before it was told.


def test_a_custom_chunk_arrives_while_its_task_runs():
    heard = threading.Event()
    flow = DAG([Task("a", lambda: get_stream_writer()("begun") or heard.wait(30))])
    chunks = flow.stream(stream_mode=["custom", "values"])
    assert next(chunks) == ("custom", "begun")
    heard.set()
    assert list(chunks) == [("values", {"a": True})]


def test_a_dag_streams_its_tasks_items_and_nested_flows():
    inner = DAG([Task("items", lambda: [1, 2]), Task("twice", lambda n: 2 * n, for_each="items")])
    flow = DAG([Task("inner", inner)])

    async def read():
        return [(len(ns), chunk) async for ns, chunk in flow.astream(subgraphs=True)]

    results = {"items": [1, 2], "twice": [2, 4]}
    assert asyncio.run(read()) == [
        (1, {"items": [1, 2]}),
        (1, {"twice": [2, 4]}),
        (0, {"inner": results}),
    ]
    start, end = flow.stream(stream_mode="tasks")
    assert (start["id"], start["name"], end["result"]) == (end["id"], "inner", results)


@pytest.mark.parametrize("is_async", [False, True])
def test_leaving_at_a_question_repeats_no_sibling(is_async):
    ran = []
    graph = saved(graph_of(">q", ">s", q=asks("q"), s=lambda s: time.sleep(0.05) or ran.append(1)))

    async def read():
        async for _ in graph.astream({}, THREAD):
            break

    assert (
        (asyncio.run(read()) is None)
        if is_async
        else "__interrupt__" in next(graph.stream({}, THREAD))
    )
    assert (graph.invoke(Command(resume=1), THREAD), ran) == ({"log": [1]}, [1])


@pytest.mark.thorough
def test_a_stream_that_is_collected_inside_a_journal_call_frees_its_thread():
    graph = saved(graph_of(">a", "a>b"))
    cycle = [graph.stream({}, THREAD)]
    cycle.append(cycle)
    next(cycle[0])
    journal = graph.checkpointer._leases.journal
    with journal._tables.lock:
        del cycle
        gc.collect()
    wait_until(lambda: journal.leases.ownership("t") is None)
