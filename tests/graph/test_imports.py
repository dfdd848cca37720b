import importlib

import pytest
from langchain_core.messages import AnyMessage
from langchain_core.runnables import RunnableConfig


def test_langchain_s_names_are_where_langgraph_has_them():
    assert importlib.import_module("towpath.langgraph.graph.message").AnyMessage is AnyMessage
    assert importlib.import_module("towpath.langgraph.graph.state").RunnableConfig is RunnableConfig


def test_a_name_that_is_left_out_says_what_to_use():
    with pytest.raises(ImportError, match=r"Use StateGraph\(MessagesState\)"):
        from towpath.langgraph.graph import MessageGraph  # noqa: F401
    assert not hasattr(importlib.import_module("towpath.langgraph.graph"), "StateGarph")
