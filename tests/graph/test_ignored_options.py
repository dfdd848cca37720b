"""What LangGraph passes over in silence gets a warning here."""

from typing import TypedDict

import pytest

from towpath import (
    START,
    CachePolicy,
    Command,
    Engine,
    InMemoryCache,
    InMemorySaver,
    InvalidFlowError,
    StateGraph,
    TowpathWarning,
    entrypoint,
    interrupt,
    task,
)

THREAD = {"configurable": {"thread_id": "1"}}


class State(TypedDict, total=False):
    value: object


def builder_of(node, **options):
    return StateGraph(State).add_node("a", node, **options).add_edge(START, "a")


def test_an_empty_map_answers_nothing_and_the_warning_shows_how_to_answer_with_it():
    graph = builder_of(lambda state: {"value": interrupt("Edits?")}).compile(InMemorySaver())
    (question,) = graph.invoke({}, THREAD)["__interrupt__"]
    with pytest.warns(TowpathWarning, match=f"resume={{'{question.id}': {{}}}}"):
        assert graph.invoke(Command(resume={}), THREAD)["__interrupt__"] == [question]
    assert graph.invoke(Command(resume={question.id: {}}), THREAD) == {"value": {}}


def test_an_engine_takes_an_empty_dict_as_the_answer():
    graph = builder_of(lambda state: {"value": interrupt("Edits?")}).compile()
    assert Engine(":memory:").run(graph, {}).answer({}).resume().result == {"value": {}}


@task(cache_policy=CachePolicy())
def cached_task(state):
    return {}


@pytest.mark.parametrize(
    "flow",
    [
        builder_of(lambda state: {}, cache_policy=CachePolicy()).compile(),
        builder_of(lambda state: {}).set_node_defaults(cache_policy=CachePolicy()).compile(),
        builder_of(lambda state: cached_task(state).result()).compile(),
        entrypoint(cache_policy=CachePolicy())(lambda state: {}),
    ],
)
def test_a_cache_policy_with_no_cache_is_warned_of(flow):
    with pytest.warns(TowpathWarning, match="has a cache_policy, and the run has no cache"):
        flow.invoke({})


def test_a_subgraph_uses_its_parents_cache_under_an_engine_too():
    calls = []
    inner = builder_of(calls.append, cache_policy=CachePolicy()).compile()
    outer, engine = builder_of(inner).compile(cache=InMemoryCache()), Engine(":memory:")
    assert [engine.run(outer, {"value": 1}).status for _ in "ab"] == ["succeeded"] * 2
    assert calls == [{"value": 1}]


def test_what_is_no_cache_policy_is_refused():
    with pytest.raises(InvalidFlowError, match=r"Use CachePolicy\("):
        builder_of(lambda state: {}, cache_policy=True).compile()
