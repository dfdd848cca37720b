"""Where LangGraph loses, repeats or hides work, and Towpath does not."""

import operator
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, TypedDict

import pytest
from support.tasks import at_once

from towpath import (
    END,
    START,
    IncompatibleFlowError,
    InMemorySaver,
    Send,
    SqliteSaver,
    StateGraph,
    ThreadBusyError,
    TowpathWarning,
    get_runtime,
)
from towpath.execution import thread_session

THREAD = {"configurable": {"thread_id": "t"}}


def extend_in_place(old, new):
    old.extend(new)
    return old


class State(TypedDict):
    count: int
    log: Annotated[list, operator.add]
    mutated: Annotated[list, extend_in_place]


def one_node(node, name="a", **options):
    return StateGraph(State).add_node(name, node, **options).add_edge(START, name)


def test_a_misspelt_key_warns(invoke):
    with pytest.warns(TowpathWarning, match="'cuont'.*Did you mean 'count'"):
        invoke(one_node(lambda state: {"cuont": 1}).compile(), {})


@pytest.mark.parametrize("choice", ["aa", Send("aa", 1)])
def test_a_route_to_an_unknown_node_raises(choice):
    graph = one_node(lambda state: None).add_conditional_edges("a", lambda state: choice).compile()
    with pytest.raises(ValueError, match=r"no such node. Did you mean 'a'"):
        graph.invoke({})


def test_a_half_join_warns_and_does_not_fire_in_a_later_run():
    builder = StateGraph(State)
    for name in "abc":
        builder.add_node(name, lambda state, name=name: {"log": [name]})
    builder.add_conditional_edges(START, lambda state: "ab"[state["count"]])
    graph = builder.add_edge(["a", "b"], "c").compile(InMemorySaver())
    for count, missing in enumerate("ba"):
        with pytest.warns(TowpathWarning, match=f"'c' did not run: it waits for '{missing}'"):
            result = graph.invoke({"count": count}, THREAD)
    assert result["log"] == ["a", "b"]


@pytest.mark.parametrize("names", ["a", "ab"])
def test_a_reducer_that_mutates_is_applied_once_beside_a_router(names):
    builder = StateGraph(State)
    for name in names:
        builder.add_node(name, lambda state, name=name: {"mutated": [name]}).add_edge(START, name)
        builder.add_conditional_edges(name, lambda state: END)
    assert builder.compile().invoke({})["mutated"] == list(names)


def test_an_append_that_is_not_returned_is_dropped_with_a_warning():
    with pytest.warns(TowpathWarning, match="changed the list 'log' in place"):
        assert one_node(lambda s: s["log"].append(1)).compile().invoke({"log": []})["log"] == []


def test_neither_a_retry_nor_the_caller_sees_a_failed_attempts_change(invoke):
    def node(state):
        if get_runtime().attempt == 1:
            state["log"].append("spoiled")
            raise ConnectionError
        return {"count": len(state["log"])}

    input = {"log": []}
    assert invoke(one_node(node, retry_policy=at_once()).compile(), input)["count"] == 0
    assert input == {"log": []}


def test_sync_and_async_nodes_mix_on_any_saver(invoke, db):
    async def first(state, config):
        return {"log": [config["metadata"]["langgraph_node"]]}

    async def route(state):
        return "b"

    builder = one_node(first).add_node("b", lambda state, runtime: {"log": [runtime.task]})
    builder.add_conditional_edges("a", route).add_conditional_edges("b", lambda state: END)
    assert invoke(builder.compile(SqliteSaver(db)), {}, THREAD)["log"] == ["a", "b"]


def test_calls_at_once_on_one_thread_take_turns(location):
    node = one_node(lambda state: {"count": state.get("count", 0) + 1})
    graph = node.compile(SqliteSaver(location))
    with ThreadPoolExecutor(8) as pool:
        counts = pool.map(lambda _: graph.invoke({}, THREAD)["count"], range(16))
    assert sorted(counts) == list(range(1, 17))


def test_a_caller_does_not_wait_for_ever(monkeypatch):
    monkeypatch.setattr(thread_session, "THREAD_WAIT_SECONDS", 0)
    has_begun, release = threading.Event(), threading.Event()
    graph = one_node(lambda s: {"count": has_begun.set() or release.wait()}).compile(
        InMemorySaver()
    )
    with ThreadPoolExecutor(1) as pool:
        pool.submit(graph.invoke, {}, THREAD)
        has_begun.wait(30)
        with pytest.raises(ThreadBusyError, match="held by process"):
            graph.invoke({}, THREAD)
        release.set()


def stopped_thread():
    def stop(state):
        raise KeyboardInterrupt

    saver = InMemorySaver()
    with pytest.raises(KeyboardInterrupt):
        one_node(stop, "review").compile(saver).invoke({}, THREAD)
    return saver


def test_resuming_at_a_node_that_was_renamed_names_it():
    with pytest.raises(IncompatibleFlowError, match=r"'review'.*Did you mean 'reviews'"):
        one_node(lambda state: None, "reviews").compile(stopped_thread()).invoke(None, THREAD)


def test_new_input_over_unfinished_work_warns():
    graph = one_node(lambda state: {"count": 1}, "review").compile(stopped_thread())
    with pytest.warns(TowpathWarning, match="unfinished run"):
        assert graph.invoke({}, THREAD)["count"] == 1
