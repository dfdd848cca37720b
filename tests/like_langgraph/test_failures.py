import asyncio

import pytest
from support.peers import compare, differential, logs


def broken(state):
    raise ValueError("broken")


def handler_of(lg, **command):
    def handler(state, error: lg.NodeError, config):
        seen = [error.node, repr(error.error), config["metadata"]["langgraph_node"]]
        return lg.Command(update={"log": seen}, **command)

    return handler


@differential
def test_a_handler_takes_the_place_of_its_node_and_its_edges(lg):
    node = (broken, {"error_handler": handler_of(lg, goto="rescue")})
    graph = lg.saved(lg.graph(">b", "b>never", b=node, rescue=None))
    yield lg.stream(graph, {}, stream_mode=["updates", "values"])
    yield lg.history(graph)


@differential
def test_a_handler_rescues_a_node_that_has_siblings(lg):
    node = (broken, {"error_handler": handler_of(lg)})
    yield lg.invoke(lg.graph(">a", ">b", ">c", "a+b>never", b=node).compile(), {})


@differential
def test_a_default_handler_follows_retries_and_does_not_catch_itself(lg):
    calls = []

    def flaky(state):
        calls.append(1)
        raise ConnectionError

    policy = lg.RetryPolicy(initial_interval=0, jitter=False)
    for handler in (logs("handled"), broken):
        builder = lg.graph(">a", a=(flaky, {"retry_policy": policy}))
        yield lg.invoke(builder.set_node_defaults(error_handler=handler).compile(), {}), len(calls)


@differential
def test_a_handler_may_ask(lg):
    graph = lg.saved(lg.graph(">a", a=(broken, {"error_handler": lg.asks("h")})))
    yield lg.invoke(graph, {})
    yield lg.state(graph).next
    yield lg.invoke(graph, lg.Command(resume="yes"))


@pytest.mark.thorough
def test_timeouts():
    async def hung(state):
        await asyncio.sleep(60)

    def program(lg):
        def handler(state, error: lg.NodeError):
            fields = {key: it for key, it in vars(error.error).items() if key[0] not in "e_"}
            return {"log": [type(error.error).__name__, fields]}

        for timeout in (0.01, lg.TimeoutPolicy(idle_timeout=0.01)):
            yield lg.invoke(lg.graph(">a", a=(hung, {"timeout": timeout})).compile(), {})
        builder = lg.graph(">a", a=(hung, {"timeout": 0.3, "error_handler": handler}))
        yield lg.invoke(builder.compile(), {})
        graph = lg.saved(lg.graph(">a", a=hung))
        graph.step_timeout = 0.5  # LangGraph also times the step that takes in the input.
        yield lg.invoke(graph, {})
        yield lg.state(graph).next
        yield lg.Send("a", 1, timeout=2).timeout

    compare(program, is_async=True)
