"""Programs that reach a task's state and runtime through its config, for `support.aliased`."""

import operator
import threading
from contextvars import Context
from typing import Annotated, TypedDict

from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph._internal._constants import CONFIG_KEY_READ, CONFIG_KEY_RUNTIME, CONFIG_KEY_SEND
from langgraph.config import get_config, get_store
from langgraph.runtime import Runtime, get_runtime
from support.peers import THREAD, attempt
from support.scripted_model import call


def _send(*items, key="log"):
    get_config()["configurable"][CONFIG_KEY_SEND]([(key, it) for it in items])


def _read(*arguments):
    return get_config()["configurable"][CONFIG_KEY_READ](*arguments)


def a_node_reads_its_own_writes_only_when_it_asks(side):
    seen = []

    def a(state):
        _send(["sent"], ["twice"])
        seen.extend([_read("log"), _read("log", True), _read("n", True), _read(["log", "n"], True)])
        seen.append(attempt(lambda: _read("unknown")))
        return {"log": ["returned"]}

    graph = side.saved(side.graph(">a", ">b", a=a))
    yield side.stream(graph, {"log": ["in"]}, stream_mode="values")
    yield seen
    yield side.everything(side.saved(side.graph(">a", a=a)), {"log": ["in"]})


def a_key_with_no_reducer_takes_one_write(side):
    yield side.invoke(side.graph(">a", a=lambda state: _send(1, key="n")).compile(), {})
    both = side.graph(">a", a=lambda state: _send(1, key="n") or {"n": 2})
    yield side.invoke(both.compile(), {})


def a_router_sees_the_writes_and_may_add_more(side):
    seen = []

    def route(state):
        seen.append((state["log"], _read("log", True)))
        _send(["routed"])
        return "b"

    for node in (lambda state: _send(["sent"]), lambda state: {"log": ["returned"]}):
        builder = side.graph(">a", "b>", a=node).add_conditional_edges("a", route)
        yield side.invoke(builder.compile(), {"log": []})
        graph = side.saved(builder)
        yield side.stream(graph, {"log": []}, stream_mode="updates")
        yield side.state(graph).values
    yield seen


def the_writes_of_a_paused_attempt_are_dropped(side):
    def a(state):
        _send(["before"])
        _send([side.interrupt("go on?")])

    graph = side.saved(side.graph(">a", a=a))
    side.invoke(graph, {"log": []})
    yield side.state(graph).values
    yield side.invoke(graph, side.Command(resume="after"))


def the_writes_of_a_failed_attempt_are_dropped(side):
    tries = []

    def a(state):
        tries.append(len(tries))
        _send([len(tries)])
        if len(tries) < 3:
            raise ConnectionError

    retried = (a, {"retry_policy": side.RetryPolicy(initial_interval=0, jitter=False)})
    yield side.invoke(side.saved(side.graph(">a", a=retried)), {"log": []})


def a_cached_node_gives_its_writes_again(side):
    calls = []

    def a(state):
        calls.append("a")
        _send(["sent"])

    builder = side.graph(">a", a=(a, {"cache_policy": side.CachePolicy()}))
    graph = builder.compile(cache=side.InMemoryCache())
    yield [side.stream(graph, {"log": []}) for _ in range(2)], calls


def a_finished_task_call_keeps_its_writes():
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.func import task
    from langgraph.graph import START, StateGraph
    from langgraph.types import Command, interrupt
    from support.peers import State

    calls = []

    @task
    def note():
        calls.append("note")
        _send(["noted"])
        return 7

    def a(state):
        return {"n": note().result() + interrupt("how many more?")}

    graph = StateGraph(State).add_node(a).add_edge(START, "a").compile(InMemorySaver())
    yield next(iter([*graph.stream({"log": []}, THREAD)]))
    yield graph.invoke(Command(resume=1), THREAD), calls


def a_tool_beside_one_that_pauses_writes_once(side):
    class Notes(TypedDict):
        messages: Annotated[list, side.add_messages]
        log: Annotated[list, operator.add]

    written = threading.Event()

    @tool
    def note() -> str:
        """Write a note."""
        _send(["noted"])
        written.set()
        return str(_read("log", True))

    @tool
    def ask() -> str:
        """Ask a person."""
        written.wait(10)
        return side.interrupt("go on?")

    graph = side.saved(side.graph(">tools", schema=Notes, tools=side.ToolNode([note, ask])))
    side.invoke(graph, {"messages": [AIMessage("", tool_calls=[call("note"), call("ask")])]})
    yield side.state(graph).values["log"]
    yield side.invoke(graph, side.Command(resume="yes"))


def a_subgraph_writes_to_its_own_state(side):
    class Inner(TypedDict):
        own: Annotated[list, operator.add]
        n: int

    def write(state):
        _send(["x", "y"], key="own")

    count = lambda state: {"n": len(_read("own"))}  # noqa: E731
    inner = side.graph(">write", "write>count", schema=Inner, write=write, count=count)
    yield side.invoke(side.saved(side.graph(">a", a=inner.compile())), {"log": []})


def a_runnable_within_a_task_has_its_own_config(side):
    inner = RunnableLambda(lambda _: {"log": [get_config()["configurable"]["user"]]})

    def a(state, config):
        return inner.invoke(state, {"configurable": config["configurable"] | {"user": "bob"}})

    yield side.invoke(side.graph(">a", a=a).compile(), {})


def a_config_carries_the_store_and_the_context_out_of_its_task(side):
    store, configs = side.InMemoryStore(), []
    builder = side.graph(">a", a=lambda state, config: configs.append(config))
    side.invoke(builder.compile(store=store), {}, context={"tenant": "acme"})

    def look(_):
        return {"log": [get_store() is store, get_runtime().context]}

    made = {"configurable": {CONFIG_KEY_RUNTIME: Runtime(store=store, context="own")}}
    for config in (configs[0], made):
        yield Context().run(RunnableLambda(look).invoke, {}, config)
    yield Context().run(side.graph(">a", a=look).compile().invoke, {}, made)
    yield attempt(get_config)


def a_stream_that_is_handed_a_copy_of_a_tasks_config_gives_values(side):
    inner = side.graph(">b").compile()

    def a(state, config):
        return {"log": [*inner.stream({"log": []}, {**config}), *inner.stream({"log": []})]}

    yield side.invoke(side.graph(">a", a=a).compile(), {})
