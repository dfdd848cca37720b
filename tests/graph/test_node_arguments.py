"""What a node or a router is given, and where it is called."""

from collections.abc import Callable, Mapping
from typing import TypedDict

import pytest
from support.graphs import graph_of

from towpath import START, CachePolicy, InMemoryCache, InMemoryStore, Send, StateGraph


class KeyStore:
    pass


def test_a_parameter_of_the_users_own_keeps_its_default():
    def node(state, store: KeyStore = "mine", writer: Callable = len, config: Mapping = ()):
        return {"log": [store, writer, config]}

    graph = graph_of(">a", a=node).compile(store=InMemoryStore())
    assert graph.invoke({})["log"] == ["mine", len, ()]


class State(TypedDict):
    n: int
    copy: dict


@pytest.mark.parametrize("cache_policy", [None, CachePolicy()])
def test_a_node_that_declares_its_reads_may_pass_its_state_on(engine, cache_policy):
    builder = StateGraph(State).add_edge(START, "a")
    builder.add_node("a", lambda it: {"copy": {"of": [it]}}, reads=["n"], cache_policy=cache_policy)
    builder.add_node("b", lambda sent: {"n": sent["n"] + 1})
    builder.add_conditional_edges("a", lambda it: Send("b", it["copy"]["of"][0]))
    result = engine.run(builder.compile(cache=InMemoryCache()), {"n": 1}).result
    assert result == {"n": 2, "copy": {"of": [{"n": 1}]}}


def test_a_store_of_the_users_own_class_is_filled_in():
    class Tenants(InMemoryStore):
        pass

    def node(state, store: Tenants | None = None):
        return {"log": [type(store)]}

    assert graph_of(">a", a=node).compile(store=Tenants()).invoke({})["log"] == [Tenants]
