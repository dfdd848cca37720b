"""A change in place is dropped. The user hears of it, unless the task's writes carry it."""

import operator
from typing import Annotated, TypedDict

import numpy as np
import pytest
from langchain_core.messages import HumanMessage
from pydantic import BaseModel
from support.graphs import graph_of

from towpath import START, InMemorySaver, MessagesState, StateGraph, TowpathWarning


class State(TypedDict, total=False):
    log: Annotated[list, operator.add]
    facts: Annotated[dict, operator.or_]
    plain: list


INPUT = {"log": [1, 2], "facts": {"a": 1}, "plain": [np.zeros(2)]}


def changing(change, returned):
    def node(state):
        change(state)
        return returned

    return graph_of(">a", a=node, schema=State).compile()


@pytest.mark.parametrize(
    ("change", "returned", "key"),
    [
        (lambda state: state["log"].reverse(), {}, "log"),
        (lambda state: state["log"].pop(), {"log": [3]}, "log"),
        (lambda state: state["facts"].update(a=2), {}, "facts"),
        (lambda state: state["facts"].update(b=2), {"facts": {"c": 3}}, "facts"),
        (lambda state: operator.setitem(state["plain"], 0, np.ones(2)), {}, "plain"),
    ],
)
def test_a_dropped_change_is_told(change, returned, key):
    with pytest.warns(TowpathWarning, match=f"Task 'a' changed the .* '{key}' in place"):
        changing(change, returned).invoke(INPUT)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("change", "returned", "expected"),
    [
        (lambda state: state["log"].append(3), {"log": [3]}, [1, 2, 3]),
        (lambda state: state["facts"].update(b=2), {"facts": {"b": 2}}, {"a": 1, "b": 2}),
        (lambda state: state["plain"].clear(), {"plain": [5]}, [5]),
    ],
)
def test_a_change_that_is_written_is_not(change, returned, expected):
    assert changing(change, returned).invoke(INPUT)[next(iter(returned))] == expected


@pytest.mark.parametrize("mode", ["values", "updates"])
def test_a_router_s_change_is_told(mode):
    def route(state):
        state["log"].clear()
        return "__end__"

    graph = graph_of(">a").add_conditional_edges("a", route).compile()
    with pytest.warns(TowpathWarning, match="router 'route' after 'a' changed the list 'log'"):
        graph.invoke({}, stream_mode=mode)


def test_so_is_a_change_to_a_state_that_is_one_dict():
    graph = graph_of(">a", a=lambda state: state.update(n=2), schema=dict).compile()
    with pytest.warns(TowpathWarning, match="changed the dict"):
        assert graph.invoke({"n": 1}) == {"n": 1}


class Form(BaseModel):
    name: str


def test_a_field_that_is_set_on_an_empty_model_is_stored():
    def fill(state):
        state["forms"][0].name = "Ada"
        return {"forms": state["forms"]}

    builder = StateGraph(TypedDict("State", {"forms": list})).add_node(fill)
    graph = builder.add_edge(START, "fill").compile(checkpointer=InMemorySaver())
    graph.invoke({"forms": [Form.model_construct()]}, {"thread_id": "t"})
    assert graph.get_state({"thread_id": "t"}).values == {"forms": [Form(name="Ada")]}


def test_messages_get_their_ids_under_an_overwrite_that_is_spelled_as_a_dict():
    write = {"messages": {"__overwrite__": [HumanMessage("hi")]}}
    builder = StateGraph(MessagesState).add_node("a", lambda _: write).add_edge(START, "a")
    graph = builder.compile(checkpointer=InMemorySaver())
    [returned] = graph.invoke({"messages": []}, {"thread_id": "t"})["messages"]
    assert returned.id and graph.get_state({"thread_id": "t"}).values["messages"] == [returned]
