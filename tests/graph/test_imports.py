import importlib
import subprocess
import sys

import pytest
from langchain_core.messages import AnyMessage
from langchain_core.runnables import RunnableConfig


def test_langchain_s_names_are_where_langgraph_has_them():
    assert importlib.import_module("towpath.langgraph.graph.message").AnyMessage is AnyMessage
    assert importlib.import_module("towpath.langgraph.graph.state").RunnableConfig is RunnableConfig


def test_a_name_that_is_left_out_says_what_to_use():
    with pytest.raises(ImportError, match="Build the flow with StateGraph"):
        from towpath.langgraph.pregel import NodeBuilder  # noqa: F401
    assert not hasattr(importlib.import_module("towpath.langgraph.graph"), "StateGarph")


@pytest.mark.thorough
@pytest.mark.parametrize("first", ["towpath.graph.compiled", "langchain_core.runnables.base"])
def test_a_graph_and_an_agent_are_runnables_whichever_is_imported_first(first):
    program = f"""
import {first}
from langchain_core.runnables import Runnable, RunnableLambda
from towpath import START, StateGraph
from towpath.agents import Agent

graph = StateGraph(dict).add_node("a", lambda it: it).add_edge(START, "a").compile()
assert isinstance(graph, Runnable) and isinstance(Agent(lambda *_: "hi"), Runnable)
assert (RunnableLambda(lambda n: dict(n=n)) | graph | len).invoke(5) == 1
"""
    subprocess.run([sys.executable, "-c", program], check=True)
