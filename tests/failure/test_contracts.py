from contextlib import suppress
from dataclasses import dataclass
from typing import TypedDict

import pydantic
import pytest
from support.graphs import THREAD, graph_of, saved
from support.peers import State
from support.tasks import at_once, returning

from towpath import (
    DAG,
    Command,
    ContractError,
    IncompleteError,
    InvalidFlowError,
    Send,
    StateGraph,
    Task,
    task,
)
from towpath.graph.check.checks import check_flow


@dataclass
class Plain:
    n: int = 0
    secret: str = ""


class Model(pydantic.BaseModel):
    n: int = 0
    secret: str = ""


def node_with(function, schema=State, **contract):
    return graph_of(">a", schema=schema, a=(function, contract)).compile()


@pytest.mark.parametrize(
    "peek", [lambda it: it["log"], lambda it: it.get("log"), lambda it: "log" in it]
)
def test_reading_another_key_fails_even_if_it_is_caught(start, peek):
    def node(state):
        with suppress(Exception):
            peek(state)

    run = start(node_with(node, reads=["n"], retry_policy=at_once(), fallback=returning(None)))
    assert (run.error.kind, run.tasks[0].attempts) == ("contract", 1)
    assert "has read 'log', and its contract allows 'n'" in run.error.message


def test_a_node_sees_only_what_it_may_read_and_may_return_that(engine):
    graph = node_with(lambda state: state, reads=["n"], writes=["n"])
    assert engine.run(graph, {"n": 1, "log": ["x"]}).result == {"n": 1, "log": ["x"]}


@pytest.mark.parametrize("schema", [Plain, Model])
def test_a_state_that_is_an_object_is_guarded_too(schema):
    def node(state):
        assert isinstance(state, schema)
        return {"n": state.n + 1}

    assert node_with(node, schema, reads=["n"]).invoke({"n": 1})["n"] == 2
    with pytest.raises(ContractError, match="has read 'secret'"):
        node_with(lambda state: state.secret, schema, reads=["n"]).invoke({"n": 1})


@pytest.mark.parametrize("result", [{"n": 1, "log": []}, Command(update={"log": []})])
def test_writing_another_key_fails_and_nothing_is_written(engine, result):
    run = engine.run(node_with(returning(result), writes=["n"]))
    assert ("has written 'log'" in run.error.message, "n" in run.state) == (True, False)


def test_a_subgraph_is_held_to_what_it_changes_and_a_person_to_nothing():
    inner = graph_of(">x", x=returning({"n": 2})).compile()
    graph = saved(graph_of(">a", a=(inner, {"writes": ["n"]})))
    assert graph.invoke({"log": ["kept"]}, THREAD) == {"log": ["kept"], "n": 2}
    graph.update_state(THREAD, {"log": ["edited"]}, as_node="a")
    assert graph.get_state(THREAD).values["log"] == ["kept", "edited"]


def test_a_pure_task_may_call_no_effect_even_through_another(engine, world):
    charge = world.effect("charge")
    for call in (charge, lambda: task(lambda: charge())().result()):
        error = engine.run(DAG([Task("a", lambda: call(), pure=True)])).error  # noqa: B023
        assert "'a' is pure, and has called the effect 'charge'" in error.message
    assert world.log == []


def test_a_contract_with_an_unknown_key_is_refused():
    with pytest.raises(InvalidFlowError, match=r"names 'lgo'.*Did you mean 'log'"):
        node_with(print, reads=["lgo"])


def findings(builder):
    return [(it.kind, it.nodes) for it in check_flow(builder.compile())]


def test_check_finds_parallel_writes_to_a_plain_key():
    def writers(key):
        return {name: (None, {"writes": [key]}) for name in "ab"}

    assert findings(graph_of(">a", ">b", **writers("n"))) == [("parallel_write", ["a", "b"])]
    assert findings(graph_of(">a", ">b", **writers("log"))) == []
    assert findings(graph_of(">a", "a>b", **writers("n"))) == []
    fan_out = graph_of(a=writers("n")["a"]).add_conditional_edges(
        "__start__", lambda s: [Send("a", n) for n in s["log"]]
    )
    assert findings(fan_out) == [("parallel_write", ["a"])]
    either = graph_of(**writers("n")).add_conditional_edges(
        "__start__", lambda s: "a" if s else "b"
    )
    assert findings(either) == []


def test_check_finds_a_read_that_nothing_before_it_writes():
    class Input(TypedDict):
        log: list

    reader, silent = (None, {"reads": ["n"], "writes": []}), (None, {"writes": []})
    writer = (None, {"writes": ["n"]})
    assert findings(graph_of(">a", "a>b", "b>c", a=silent, b=reader, c=writer)) == [
        ("unwritten_read", ["b"])
    ]
    assert findings(graph_of(">a", "a>b", a=writer, b=reader)) == []
    assert findings(graph_of(">a", "a>b", b=reader)) == []
    assert findings(graph_of(">b", b=reader)) == []
    builder = StateGraph(State, input_schema=Input).add_node("b", print, reads=["n"])
    assert findings(builder.set_entry_point("b")) == [("unwritten_read", ["b"])]


def test_check_follows_error_edges_and_handlers():
    builder = graph_of(">a", "a>a", "catch>last").add_error_edge("a", "catch", on="budget")
    assert findings(builder) == []
    assert (
        findings(graph_of(">a", a=(None, {"error_handler": lambda s: Command(goto="b")}), b=None))
        == []
    )


def test_succeeded_when_decides(start, invoke):
    builder = graph_of(">a")
    assert start(builder.compile(succeeded_when=lambda state: state["log"])).status == "succeeded"
    error = start(builder.compile(succeeded_when=lambda state: state["n"])).error
    assert (error.kind, error.task, "KeyError('n')" in error.message) == ("incomplete", None, True)
    with pytest.raises(IncompleteError, match="is false of its result"):
        invoke(DAG([Task("a", returning(0))], succeeded_when=lambda result: result["a"]))
