"""Each program runs on LangGraph and on Towpath, with only the import changed."""

import asyncio
import importlib
import operator
import sqlite3
from types import SimpleNamespace
from typing import Annotated, NotRequired, TypedDict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

THREAD = {"configurable": {"thread_id": "t", "user": "ada"}}


class State(TypedDict):
    log: Annotated[list, operator.add]
    total: NotRequired[Annotated[int, operator.add]]
    note: str


def api(package):
    modules = ("graph", "types", "errors", "checkpoint.memory", "checkpoint.sqlite")
    members = [vars(importlib.import_module(f"{package}.{name}")) for name in modules]
    return SimpleNamespace(**{name: value for each in members for name, value in each.items()})


PEER, OURS = api("langgraph"), api("towpath.langgraph")


def logs(name):
    return lambda state: {"log": [f"{name}{len(state['log'])}"], "total": 1}


def builder_of(lg, names, edges):
    builder = lg.StateGraph(State)
    for name in names:
        builder.add_node(name, logs(name))
    for source, target in edges:
        builder.add_edge(source, target)
    return builder


def described(snapshot):
    tasks = [(task.name, task.path, task.result, bool(task.error)) for task in snapshot.tasks]
    has_parent = snapshot.parent_config is not None
    return snapshot.values, snapshot.next, snapshot.metadata, tasks, has_parent


def history(graph, **options):
    return [described(snapshot) for snapshot in graph.get_state_history(THREAD, **options)]


def fan_out(lg):
    builder = builder_of(lg, ["z", "B", "a", "end"], [(name, "end") for name in "zBa"])
    builder.add_node("item", lambda item: {"log": [item]}).add_edge("item", "end")
    builder.add_conditional_edges(
        lg.START, lambda state: ["z", *(lg.Send("item", n) for n in range(11)), "a", "B"]
    )
    return builder


def cycle(lg):
    builder = builder_of(lg, ["a"], []).set_entry_point("a")
    return builder.add_conditional_edges("a", lambda s: s["total"] % 3 > 0, {1: "a", 0: lg.END})


def uneven_join(lg):
    edges = [(lg.START, "a"), (lg.START, "b"), ("b", "c"), (["a", "c"], "d"), ("a", "e")]
    return builder_of(lg, "abcde", [*edges, ("c", "e")])


def subgraph(lg):
    inner = builder_of(lg, "xy", [(lg.START, "x"), ("x", "y")]).compile()
    builder = builder_of(lg, "a", [(lg.START, "a")])
    builder.add_node("inner", lambda state: {"note": " ".join(inner.invoke(state)["log"])})
    return builder.add_edge("a", "inner")


def writes_nothing(lg):
    return lg.StateGraph(State).add_node("a", lambda state: None).add_edge(lg.START, "a")


@pytest.mark.parametrize("program", [fan_out, cycle, uneven_join, subgraph, writes_nothing])
def test_results_and_history(program):
    def observe(lg):
        graph = program(lg).compile(checkpointer=lg.InMemorySaver())
        unused = described(graph.get_state(THREAD))
        results = [graph.invoke({"log": ["in"], "note": "n"}, THREAD)]
        results += [asyncio.run(graph.ainvoke({"total": 3}, THREAD)), graph.invoke(None, THREAD)]
        third = list(graph.get_state_history(THREAD))[2].config
        return {
            "results": [unused, results, program(lg).compile().invoke({})],
            "history": history(graph),
            "pages": [history(graph, before=third, limit=2), history(graph, filter={"step": 0})],
            "states": [described(graph.get_state(config)) for config in (THREAD, third)],
        }

    assert observe(OURS) == observe(PEER)


NODES = ["a", "B", "n10", "n2"]
targets = st.lists(st.sampled_from(NODES), max_size=2, unique=True)


@settings(max_examples=60)
@given(
    st.sampled_from([["a"], ["n2"], ["B", "n10"], NODES]),
    st.lists(st.tuples(targets, targets, targets), min_size=4, max_size=4),
)
def test_random_graphs(first, wiring):
    def observe(lg):
        builder = builder_of(lg, NODES, [(lg.START, name) for name in first])
        for place, (name, (edges, routed, sent)) in enumerate(zip(NODES, wiring, strict=True)):
            for target in edges:
                if NODES.index(target) > place:
                    builder.add_edge(name, target)
            choice = [*routed, *(lg.Send(target, {"log": [name] * place}) for target in sent)]
            builder.add_conditional_edges(name, lambda s, c=choice: c if s["total"] < 6 else [])
        graph = builder.compile(checkpointer=lg.InMemorySaver())
        return graph.invoke({"log": []}, THREAD), history(graph)

    assert observe(OURS) == observe(PEER)


def test_invoke_none_carries_on_after_a_failure_in_a_new_saver(tmp_path):
    def observe(lg, file):
        calls = []

        def graph(fails):
            def flaky(state):
                calls.append("flaky")
                return {"note": 1 / (not fails)}

            builder = builder_of(lg, ["a", "z"], [(lg.START, "a")]).add_node(flaky)
            builder.add_node("b", lambda state: calls.append("b") or {"log": ["b"]})
            builder.add_edge("a", "b").add_edge("b", "flaky").add_edge("flaky", "z")
            return builder.compile(lg.SqliteSaver(sqlite3.connect(file, check_same_thread=False)))

        with pytest.raises(ZeroDivisionError):
            graph(fails=True).invoke({"log": []}, THREAD)
        stopped = described(graph(fails=False).get_state(THREAD))
        return stopped, graph(fails=False).invoke(None, THREAD), calls

    assert observe(OURS, tmp_path / "ours.db") == observe(PEER, tmp_path / "peer.db")


def routed(lg, choice, path_map=None):
    builder = builder_of(lg, "a", [(lg.START, "a")])
    return builder.add_conditional_edges("a", lambda state: choice, path_map).compile()


def returns(lg, update, names="a"):
    builder = lg.StateGraph(State)
    for name in names:
        builder.add_node(name, lambda state: update).add_edge(lg.START, name)
    return builder.compile()


@pytest.mark.parametrize(
    ("error", "mistake"),
    [
        ("ValueError", lambda lg: builder_of(lg, "aa", [])),
        ("ValueError", lambda lg: builder_of(lg, [lg.END], [])),
        ("ValueError", lambda lg: builder_of(lg, ["a:b"], [])),
        ("ValueError", lambda lg: builder_of(lg, "a", []).compile()),
        ("ValueError", lambda lg: builder_of(lg, "a", [(lg.START, "b")]).compile()),
        ("ValueError", lambda lg: builder_of(lg, "a", [(["a", "b"], "a")])),
        ("ValueError", lambda lg: routed(lg, None).invoke({})),
        ("ValueError", lambda lg: routed(lg, []).get_state(THREAD)),
        ("ValueError", lambda lg: cycle(lg).compile(lg.InMemorySaver()).invoke({})),
        ("KeyError", lambda lg: routed(lg, "b", {"c": "a"}).invoke({})),
        ("InvalidUpdateError", lambda lg: routed(lg, [lg.Send(lg.END, 1)]).invoke({})),
        ("InvalidUpdateError", lambda lg: returns(lg, 5).invoke({})),
        ("InvalidUpdateError", lambda lg: returns(lg, {}).invoke(5)),
        ("InvalidUpdateError", lambda lg: returns(lg, {"note": "same"}, "ab").invoke({})),
        ("EmptyInputError", lambda lg: returns(lg, {}).invoke(None)),
        ("GraphRecursionError", lambda lg: routed(lg, "a").invoke({}, {"recursion_limit": 5})),
    ],
)
def test_mistakes_raise_the_same_class(error, mistake):
    for lg in (OURS, PEER):
        with pytest.raises(Exception) as raised:
            mistake(lg)
        assert error in [cls.__name__ for cls in raised.type.__mro__]


@pytest.mark.parametrize("limit", [2, 3, 4])
def test_the_step_limit_bites_at_the_same_step(limit):
    def observe(lg):
        try:
            return cycle(lg).compile().invoke({}, {"recursion_limit": limit})
        except lg.GraphRecursionError:
            return "too many steps"

    assert observe(OURS) == observe(PEER)
