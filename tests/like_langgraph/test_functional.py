"""`entrypoint` and `task`."""

import asyncio
import time

import pytest
from support.peers import THREAD, attempt, differential


@differential
def test_tasks_are_not_run_again(lg):
    calls = []

    @lg.task
    def double(n, *, by=2):
        calls.append(n)
        lg.get_stream_writer()(n)
        return n * by

    @lg.entrypoint(checkpointer=lg.InMemorySaver())
    def flow(n):
        first = double(n).result()
        return [first, lg.interrupt("go on?"), double(first, by=3).result()]

    yield lg.stream(flow, 1, stream_mode=["updates", "values", "custom"]), lg.state(flow)
    yield lg.stream(flow, lg.Command(resume="yes"), stream_mode=["updates", "values"]), calls
    yield lg.history(flow), flow.name, lg.invoke(flow, 5), lg.invoke(flow, 5, version="v2")
    yield lg.stream(flow, 2, stream_mode="tasks")


@differential
def test_previous_and_final(lg):
    @lg.entrypoint(checkpointer=lg.InMemorySaver())
    def total(n, *, previous=None):
        return lg.entrypoint.final(value=previous, save=n + (previous or 0))

    @lg.entrypoint(checkpointer=lg.InMemorySaver())
    def collect(item, previous):
        return [*(previous or []), item]

    yield [lg.invoke(flow, n) for flow in (total, collect) for n in (1, 2, 3)]
    yield lg.state(total), lg.stream(total, 4), lg.history(collect)
    yield lg.update(collect, ["set"]), lg.invoke(collect, 4)


@differential
def test_parallel_tasks_ask_and_fail(lg):
    attempts = []

    @lg.task
    def ask(n):
        return lg.interrupt(n)

    @lg.task(name="named", retry_policy=lg.RetryPolicy(0.001, jitter=False, retry_on=KeyError))
    def flaky():
        attempts.append(1)
        return {2: "ok"}[len(attempts)]

    @lg.entrypoint(checkpointer=lg.InMemorySaver())
    def flow(count):
        return [flaky().result(), *[it.result() for it in [ask(n) for n in range(count)]]]

    [asked] = lg.invoke(flow, 3)["__interrupt__"]
    yield asked, lg.state(flow).interrupts, lg.invoke(flow, lg.Command(resume={asked.id: "a"}))
    for answer in "bc":
        [asked] = lg.state(flow).interrupts
        yield lg.invoke(flow, lg.Command(resume={asked.id: answer}))
    yield attempts, lg.invoke(lg.entrypoint()(lambda _: flaky().result()), 1)


@differential
def test_async_tasks(lg):
    @lg.task
    async def slow(n):
        await asyncio.sleep(0.02 * n)
        return n

    @lg.task
    def plain(n):
        return -n

    @lg.entrypoint(checkpointer=lg.InMemorySaver())
    async def flow(count):
        values = await asyncio.gather(*(slow(n) for n in reversed(range(count))))
        return values, await plain(1), lg.interrupt("?")

    lg.is_async = True
    yield lg.stream(flow, 3), lg.stream(flow, lg.Command(resume="!"))


@differential
@pytest.mark.thorough
def test_with_graphs_the_cache_and_the_store(lg):
    calls = []
    inner = lg.graph(">x").compile()

    @lg.task(cache_policy=lg.CachePolicy())
    def cached(n):
        calls.append(n)
        return inner.invoke({"n": n})

    @lg.entrypoint(cache=lg.InMemoryCache(), store=lg.InMemoryStore())
    def flow(n, store, runtime, config):
        store.put(("a",), "k", {"n": n})
        first = cached(n).result()
        time.sleep(0.3)  # LangGraph fills its cache in the background.
        return first, cached(n).result(), runtime.context, store.get(("a",), "k").value

    yield lg.stream(flow, 1, subgraphs=True, context="c"), calls
    graph = lg.saved(lg.graph(">a", a=lambda state: {"log": [cached(7).result()]}))
    yield lg.stream(graph, {}), lg.state(graph)
    outer = lg.entrypoint(store=lg.InMemoryStore())(lambda n: flow.invoke(n))
    yield lg.invoke(outer, 2, THREAD)


@differential
def test_mistakes(lg):
    def generator(input):
        yield input

    yield attempt(lambda: lg.entrypoint()(generator)), attempt(lambda: lg.entrypoint()(lambda: 1))
    yield attempt(lg.task(lambda: 1))
