"""A run finds its own flow again, whatever that is called and however it came by the name."""

import pytest
from support.graphs import graph_of

from towpath import (
    DAG,
    Engine,
    IncompatibleFlowError,
    InvalidInputError,
    Task,
    entrypoint,
    interrupt,
)


@entrypoint()
def doubled(n):
    return n * 2


@pytest.mark.parametrize(
    ("flow", "input", "result"),
    [
        (doubled, 4, 8),
        (graph_of(">a", a=lambda _: {"n": 8}).compile().with_config(run_name="other"), {}, None),
    ],
    ids=["entrypoint", "renamed"],
)
def test_another_engine_carries_it_on(db, flow, input, result):
    with Engine(db) as engine:
        engine.submit(flow, input, id="r")
    with Engine(db, flows=[flow]) as engine:
        engine.work(until_idle=True)
        [run] = engine.runs(flow=flow)
        assert run.result == (result or flow.invoke(input))


def test_a_dags_name_cannot_change_under_its_runs():
    with pytest.raises(AttributeError):
        DAG(name="old").name = "new"


def test_schedules_of_flows_with_no_name_each_run_their_own(timed, clock):
    for task, value in (("a", 1), ("a", 2), ("b", 3)):
        timed.schedule(DAG([Task(task, lambda value=value: value)]), "1h", name=f"s{value}")
    clock.advance("1h")
    timed.work(until_idle=True)
    results = {run.id[:2]: run.result for run in timed.runs()}
    assert results == {"s1": {"a": 1}, "s2": {"a": 2}, "s3": {"b": 3}}


def test_a_second_flow_with_no_name_does_not_take_over_a_schedule(timed):
    timed.schedule(DAG([Task("a", lambda: 1)]), "1h")
    with pytest.raises(InvalidInputError, match="with the tasks 'a'"):
        timed.schedule(DAG([Task("b", lambda: 1)]), "1h")
    edited = DAG([Task("a", lambda: 1), Task("b", lambda: 1)])
    assert timed.schedule(edited, "@daily").when == "@daily"


def test_a_refused_migration_leaves_the_run_its_old_code(engine):
    def flow(result):
        return DAG([Task("a", lambda: interrupt("?") and result)], name="f")

    run = engine.run(flow("old"))
    with pytest.raises((InvalidInputError, IncompatibleFlowError)):
        run.migrate(flow("new"), rename={"missing": "a"})
    assert engine.get(run.id).answer(True).resume().result == {"a": "old"}


def test_a_refused_release_adds_no_flow_and_keeps_the_canary(engine):
    old, new, third = (DAG([Task("a", lambda: 1)], name="f", version=it) for it in (1, 2, 3))
    engine.release(old)
    engine.release(new, share=0.5)
    with pytest.raises(InvalidInputError, match="is the stable version"):
        engine.release(old, share=0.1)
    with pytest.raises(InvalidInputError, match="share"):
        engine.release(third, share=7)
    assert {engine.submit("f", id=f"r{n}").version for n in range(20)} == {"1", "2"}
    assert ("f", "3") not in engine._flows.ids()


def test_handles_of_one_thing_are_equal_and_outlive_it(timed):
    flow = DAG([Task("a", lambda: 1)], name="f")
    run, other = timed.run(flow, id="r"), timed.run(flow)
    assert {run, timed.get("r"), other} == {run, other} and run != other
    assert {timed.schedule(flow, "1h")} == {*timed.schedules().values()}
    timed.prune(older_than=0)
    assert "'r'" in repr(run)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("lease", lambda _: Engine(":memory:", lease="soon")),
        ("grace", lambda it: it.work(grace=-1)),
        ("max_runs", lambda it: it.work(max_runs=0)),
        ("older_than", lambda it: it.prune(older_than="a while")),
        ("limit", lambda it: it.runs(limit=-1)),
        ("timeout", lambda it: it.run(doubled, 1).wait("soon")),
        ("count", lambda it: it.schedule(doubled, "1h", input=1).next_times(-1)),
    ],
)
def test_a_bad_argument_is_bad_input_and_is_named(name, call):
    with Engine(":memory:") as engine, pytest.raises(InvalidInputError, match=name):
        call(engine)
