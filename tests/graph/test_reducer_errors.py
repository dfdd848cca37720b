"""A reducer's exception says which key it was reducing, and who wrote the value."""

import operator
from typing import Annotated, TypedDict

import pytest
from support.peers import shortcuts_switched

from towpath import END, START, Command, Send, StateGraph
from towpath.langgraph.channels import DeltaChannel
from towpath.langgraph.checkpoint.memory import InMemorySaver

THREAD = {"configurable": {"thread_id": "t"}}


class State(TypedDict):
    log: Annotated[list, operator.add]


def notes_of(call, *args):
    with pytest.raises(TypeError) as caught:
        call(*args)
    return [note for note in caught.value.__notes__ if "reducer" in note]


def note(who):
    return f"The reducer of the state's key 'log' raised this, given what {who} wrote."


@pytest.mark.parametrize("has_shortcuts", [True, False])
@pytest.mark.parametrize("has_router", [True, False])
@pytest.mark.parametrize("others", ["", "az"])
def test_the_note_names_the_node(has_shortcuts, has_router, others):
    builder = StateGraph(State).add_node("bad", lambda _: {"log": 1}).add_edge(START, "bad")
    for name in others:
        builder.add_node(name, lambda _: {"log": ["fine"]}).add_edge(START, name)
    if has_router:
        builder.add_conditional_edges("bad", lambda _: END)
    with shortcuts_switched(has_shortcuts):
        assert notes_of(builder.compile().invoke, {}) == [note("'bad'")]


def test_the_note_names_a_send_the_input_or_a_command():
    builder = StateGraph(State).add_node("item", lambda value: {"log": value})
    builder.add_conditional_edges(START, lambda _: [Send("item", it) for it in ([0], 1, [2])])
    assert notes_of(builder.compile().invoke, {}) == [note("'item[1]'")]
    assert notes_of(builder.compile().invoke, {"log": 1}) == [note("the input")]
    graph = builder.compile(InMemorySaver(), interrupt_before=["item"])
    graph.invoke({}, THREAD)
    assert notes_of(graph.invoke, Command(update={"log": 1}), THREAD) == [note("'the Command'")]


def test_the_note_of_a_delta_channel_names_all_the_writers_of_the_step():
    class Batched(TypedDict):
        log: Annotated[list, DeltaChannel(lambda old, writes: sum(writes, old))]

    builder = StateGraph(Batched).add_node("a", lambda _: {"log": [0]}).add_edge(START, "a")
    builder.add_node("b", lambda _: {"log": 1}).add_edge(START, "b")
    assert notes_of(builder.compile().invoke, {}) == [note("'a', 'b'")]
