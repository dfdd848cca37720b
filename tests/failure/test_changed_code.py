import operator
from typing import Annotated, TypedDict

import pytest
from support.graphs import asks, graph_of
from support.tasks import arguments, broken, returning, statuses

from towpath import (
    DAG,
    Engine,
    IncompatibleFlowError,
    InvalidInputError,
    RunConflictError,
    SqliteSaver,
    Task,
    TowpathWarning,
    interrupt,
)


class Renamed(TypedDict, total=False):
    log: Annotated[list, operator.add]
    count: int


class Smaller(TypedDict, total=False):
    log: Annotated[list, operator.add]


def approval(first="draft", second="ask", version=None, *more):
    ask = Task(second, lambda text: (text, interrupt("a?"), interrupt("b?")), depends_on=first)
    return DAG([Task(first, lambda topic: topic.upper()), ask, *more], version=version)


def waiting(db, flow, input=None):
    return Engine(db).run(flow, input, id="r")


def with_code(db, flow):
    return Engine(db, flows=[flow]).get("r")


def refused(db, flow, problem):
    run = with_code(db, flow)
    before = len(list(run.events()))
    with pytest.raises(IncompatibleFlowError, match=problem):
        run.resume()
    assert len(list(run.events())) == before
    return run


def test_added_tasks_and_keys_are_safe(db):
    waiting(db, graph_of(">a", schema=Smaller, a=asks("a")).compile()).answer(1)
    run = with_code(db, graph_of(">a", "a>b", a=asks("a")).compile()).resume()
    assert run.result == {"log": [1, "b"]}


def test_a_removed_key_warns_and_a_renamed_one_is_refused(db):
    waiting(db, graph_of(">a", a=asks("a")).compile(), {"n": 1}).answer(1)
    refused(db, graph_of(">a", schema=Renamed, a=asks("a")).compile(), "has 'n'.*'count' instead")
    with pytest.warns(TowpathWarning, match="has 'n', which this graph lacks"):
        with_code(db, graph_of(">a", schema=Smaller, a=asks("a")).compile()).resume()


def test_a_changed_join_that_is_half_filled_is_refused(db):
    edges = (">a", ">x", "x>b")
    waiting(db, graph_of(*edges, "a+b>c", b=asks("b")).compile()).answer(1)
    refused(db, graph_of(*edges, "a+b+x>c", b=asks("b")).compile(), "join into 'c'")


def test_a_dag_is_migrated_with_its_results_and_answers(db):
    waiting(db, approval(version=1), {"topic": "tea"}).answer("A").resume()
    new = approval(
        "write", "approve", 2, Task("publish", lambda it, site: (it, site), depends_on="approve")
    )
    run = refused(db, new, "version='1'.*input 'site'.*task 'draft', 'ask'")

    rename = {"draft": "write", "ask": "approve"}
    run.migrate(
        new,
        rename=rename,
        state=lambda it: it | {"site": "blog", "write": it["write"] + "!"},
        by="ada",
    )
    assert statuses(run) == {"write": "completed", "approve": "waiting", "publish": "pending"}
    run = with_code(db, new).answer("B").resume()
    assert run.result["publish"] == (("TEA!", "A", "B"), "blog")
    assert run.result["write"] == "TEA!"
    [event] = [it for it in run.events() if it.kind == "run_migrated"]
    assert (event.by, event.detail) == (
        "ada",
        "to version 2, draft is now write, ask is now approve",
    )
    assert run.fork("publish").resume().result == run.result


def test_a_graph_is_migrated_and_its_effects_do_not_repeat(db, world):
    mail = world.effect("mail")

    def node(state):
        return {"log": [mail(), interrupt("ok?"), state.get("count")]}

    old = graph_of(">a", ">x", "x>b", "a+b>c", b=node).compile(name="g")
    waiting(db, old, {"n": 3}).answer("yes")
    new = graph_of(">a", ">x", "x>review", "a+review>c", schema=Renamed, review=node)
    run = refused(db, new.compile(name="g"), "node 'b'")
    run.migrate(
        new.compile(name="g"),
        rename={"b": "review"},
        state=lambda it: {"log": it["log"], "count": it["n"]},
    )
    assert new.compile(SqliteSaver(db), name="g").get_state({"thread_id": "r"}).next == ("review",)
    assert run.resume().result == {"log": ["a", "x", "mail done", "yes", 3, "c"], "count": 3}
    assert world.log == ["mail"]


def test_a_change_inside_a_nested_flow_is_seen_before_anything_is_written(db):
    def outer(name, inner):
        return DAG([Task(name, inner)])

    waiting(db, outer("sub", approval()), {"topic": "tea"}).answer("A")
    new = outer("part", approval(second="approve"))
    run = refused(db, outer("sub", approval(second="approve")), "In 'sub': The run has task 'ask'")
    run.migrate(new, rename={"sub": "part", "sub/ask": "approve"}).resume().answer("B").resume()
    assert run.result == {"part": {"draft": "TEA", "approve": ("TEA", "A", "B")}}
    assert list(statuses(run)) == ["part", "part/draft", "part/approve"]


def test_a_run_can_be_migrated_twice_and_names_can_be_swapped(db):
    waiting(db, approval("a", "b"), {"topic": "tea"}).answer("A").resume()
    run = with_code(db, approval("b", "a")).migrate(approval("b", "a"), rename={"a": "b", "b": "a"})
    run.migrate(approval("b", "c", 3), rename={"a": "c"}).answer("B").resume()
    assert run.result == {"b": "TEA", "c": ("TEA", "A", "B")}


def test_a_failed_run_is_migrated_and_retried(db):
    waiting(db, DAG([Task("a", returning(1)), Task("b", broken, depends_on="a")]))
    new = DAG([Task("a", broken), Task("fixed", arguments, depends_on="a")], version=2)
    run = Engine(db).get("r").migrate(new, rename={"b": "fixed"})
    assert run.error.message == "broken"
    assert run.retry().resume().result == {"a": 1, "fixed": (1,)}


@pytest.mark.parametrize(
    ("options", "error", "problem"),
    [
        ({}, IncompatibleFlowError, "not enough.*task 'ask'"),
        ({"rename": {"ask": "aprove"}}, InvalidInputError, "Did you mean 'approve'"),
        ({"rename": {"aks": "approve"}}, InvalidInputError, "no task 'aks' to rename"),
        ({"rename": {"ask": "draft"}}, InvalidInputError, "both be called 'draft'"),
        (
            {"rename": {"ask": "approve"}, "state": lambda it: None},
            InvalidInputError,
            "must return",
        ),
        (
            {"rename": {"ask": "approve"}, "state": lambda it: {}},
            InvalidInputError,
            "left out 'draft'",
        ),
        ({"rename": {"ask": "approve"}, "state": lambda it: 1 / 0}, ZeroDivisionError, "zero"),
    ],
)
def test_a_migration_that_does_not_work_changes_nothing(db, options, error, problem):
    run = waiting(db, approval(), {"topic": "tea"})
    before = list(run.events())
    with pytest.raises(error, match=problem):
        run.migrate(approval(second="approve"), **options)
    assert list(run.events()) == before
    assert run.answer(1).resume().answer(2).resume().status == "succeeded"
    with pytest.raises(RunConflictError, match="is over"):
        run.migrate(approval())


def test_an_update_after_a_rename_does_not_repeat_an_effect(db, world):
    mail = world.effect("mail")

    def graph(name):
        node = {name: lambda state: {"log": [mail(), interrupt("?")]}}
        return graph_of(">a", f"a>{name}", **node).compile(SqliteSaver(db))

    waiting(db, graph("old")).migrate(new := graph("new"), rename={"old": "new"})
    new.update_state({"thread_id": "r"}, {"n": 1})
    new.invoke(None, {"thread_id": "r"})
    assert world.log == ["mail"]
