"""`prune`, `verify`, `export` and `import`."""

import json
import sqlite3
from contextlib import closing
from typing import TypedDict

import pytest
from support.graphs import asks, graph_of
from support.tasks import broken, exactly, returning

from towpath import (
    DAG,
    Engine,
    InvalidInputError,
    Pruned,
    RunConflictError,
    SqliteSaver,
    Task,
    UnknownRunError,
    interrupt,
    sleep,
)


class Counter(TypedDict, total=False):
    n: int
    note: str


def counting(until, **options):
    builder = graph_of(">a", schema=Counter, a=lambda state: {"n": state.get("n", 0) + 1})
    builder.add_conditional_edges("a", lambda state: "a" if state["n"] % until else "__end__")
    return builder.compile(**options)


def test_prune_goes_by_age_and_status_and_spares_open_runs(timed, clock):
    tasks = {"succeeded": returning(1), "failed": broken, "waiting": lambda: interrupt("?")}
    runs = [timed.run(DAG([Task("a", it)]), id=id) for id, it in tasks.items()]
    clock.advance("31d")
    timed.run(DAG(), id="recent")
    assert timed.prune(older_than="30d", dry_run=True) == Pruned(runs=2)
    assert timed.prune(older_than="30d", status="succeeded") == Pruned(runs=1)
    assert [run.id for run in timed.runs()] == ["recent", "waiting", "failed"]
    timed.prune(older_than=0)
    assert [run.id for run in timed.runs()] == ["waiting"]
    with pytest.raises(UnknownRunError):
        _ = runs[0].status
    with pytest.raises(InvalidInputError, match="Only runs that have"):
        timed.prune(older_than=0, status="waiting")


def test_a_thread_stays_whole_while_any_of_its_runs_must(timed, clock):
    timed.run(counting(1), thread="t")
    clock.advance("31d")
    timed.run(counting(1), thread="t")
    assert timed.prune(older_than="30d") == Pruned()


def test_business_keys_stay_unless_asked(engine, world):
    charge = world.effect("charge", key=lambda: "A")
    flow = DAG([Task("a", lambda: charge())])
    engine.run(flow)
    engine.prune(older_than=0)
    engine.run(flow)
    assert (engine.prune(older_than=0, keys=True), world.log) == (
        Pruned(runs=1, keys=1),
        ["charge"],
    )
    engine.run(flow)
    assert world.log == ["charge", "charge"]


@pytest.mark.parametrize(("runs", "steps"), [(1, 700), (100, 1)])
@pytest.mark.thorough
def test_a_long_thread_is_shortened_and_goes_on(engine, runs, steps):
    for turn in range(runs):
        last = engine.run(counting(steps), {} if turn else {"note": "kept"}, thread="t")
    for _ in range(2):
        gone = engine.prune(older_than=0, keep_checkpoints=5)
        assert gone.checkpoints > 150
        assert (len(engine.runs(limit=None)) < 50, engine.verify()) == (True, [])
        assert 0 < len(last.tasks) < 350
        assert engine.prune(older_than=0, keep_checkpoints=5) == Pruned()
        before = last.result["n"]
        for _ in range(runs):
            last = engine.run(counting(steps), thread="t")
        assert last.result == {"n": before + runs * steps, "note": "kept"}


@pytest.mark.thorough
def test_what_is_left_of_a_history_is_right_and_the_rest_is_gone(db):
    graph, thread = counting(700, checkpointer=SqliteSaver(db)), {"thread_id": "t"}
    graph.invoke({"n": -1, "note": "kept"}, thread)
    graph.invoke({}, thread)
    before = list(graph.get_state_history(thread))
    Engine(db).prune(older_than=0, keep_checkpoints=10)
    left = list(graph.get_state_history(thread))
    assert 10 <= len(left) < 350
    assert [(it.values, it.config) for it in left] == [
        (it.values, it.config) for it in before[: len(left)]
    ]
    assert graph.invoke(None, left[-1].config) == {"n": 700, "note": "kept"}
    for pruned in (before[500], before[700], before[-1]):
        with pytest.raises(Exception, match="has no checkpoint"):
            graph.invoke(None, pruned.config)


def test_an_open_runs_checkpoints_are_all_kept(engine):
    builder = graph_of(
        ">a", schema=Counter, a=lambda it: {"n": it["n"] + 1 if it["n"] < 200 else interrupt("?")}
    )
    run = engine.run(builder.add_edge("a", "a").compile(), {"n": 0})
    assert (engine.prune(older_than=0, keep_checkpoints=1), len(run.tasks)) == (Pruned(), 201)


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (
            "UPDATE towpath_entries SET payload = x'90' WHERE seq = 3",
            "event 3 of thread 'r': a value",
        ),
        ("UPDATE towpath_entries SET at = 0 WHERE seq = 3", "event 3 of thread 'r': its checksum"),
        ("DELETE FROM towpath_entries WHERE seq = 3", "event 3 of thread 'r': it is missing"),
        ("DELETE FROM towpath_entries WHERE seq = 5", "event 6 of thread 'r': it is missing"),
        ("UPDATE towpath_runs SET status = 'failed'", "run 'r' is listed as failed"),
    ],
)
def test_verify_names_a_damaged_event(db, damage, problem):
    engine = Engine(db)
    engine.run(DAG([Task("a", returning(1)), Task("b", returning(2), after="a")]), id="r")
    assert engine.verify() == []
    with closing(sqlite3.connect(db)) as connection, connection:
        connection.execute(damage)
    [found] = engine.verify()
    assert problem in found


def travelling(world):
    charge = world.effect("charge", key=lambda: "A")
    inner = graph_of(
        ">a", "a>b", a=lambda state: {"log": [charge(), (2**70, b"x" * 50_000)]}, b=asks("b")
    )
    return DAG([Task("inner", inner.compile()), Task("nap", lambda: sleep("1h") and None)])


def test_a_run_begun_offline_is_carried_on_in_another_journal(timed, clock, tmp_path, world):
    flow = travelling(world)
    offline = Engine(tmp_path / "laptop.db", clock=clock).run(flow, id="r")
    exported = json.loads(json.dumps(offline.export()))
    run = timed.import_run(exported)
    assert [it.at for it in run.events()] == [it.at for it in offline.events()]

    run.answer("yes")
    assert timed.import_run(exported).status == "queued"
    clock.advance("1h")
    timed.run(flow, id="other")
    timed.work(until_idle=True)
    assert exactly(run.result) == exactly(offline.answer("yes").resume().result)
    assert (world.log, timed.verify()) == (["charge"], [])


def test_an_import_that_clashes_or_was_changed_is_refused(engine, world):
    exported = Engine(":memory:").run(travelling(world), id="r").export()
    engine.run(travelling(world), id="mine")
    with pytest.raises(RunConflictError, match="business key 'A'"):
        engine.import_run(exported)
    engine.run(DAG(), id="r")
    with pytest.raises(RunConflictError, match="has another run 'r'"):
        engine.import_run(exported)
    for change in (
        {"entries": exported["entries"][:-1]},
        {"entries": [{}]},
        {"runs": []},
        {"keys": 1},
    ):
        with pytest.raises(InvalidInputError, match="changed or cut short"):
            engine.import_run(exported | change)
    with pytest.raises(InvalidInputError, match="Upgrade"):
        engine.import_run(exported | {"format": 99})
    assert [run.id for run in engine.runs()] == ["r", "mine"]


@pytest.mark.thorough
def test_a_subgraph_remembers_through_a_shortening(engine):
    inner = graph_of(">x", x=lambda state: {"log": ["x"], "n": len(state["log"])}).compile(
        checkpointer=True
    )
    builder = graph_of(schema=Counter, inner=inner, other=returning(None))
    graph = builder.add_conditional_edges("__start__", lambda state: state["note"]).compile()
    for note in ["inner"] * 3 + ["other"] * 120:
        engine.run(graph, {"note": note}, thread="t")
    assert engine.prune(older_than=0, keep_checkpoints=1).runs > 3
    assert engine.run(graph, {"note": "inner"}, thread="t").result["n"] == 3


def test_a_later_export_of_a_thread_adds_what_is_new(engine):
    source = Engine(":memory:")
    for _ in range(3):
        run = engine.import_run(source.run(counting(1), thread="t").export())
    assert (run.result, len(engine.runs()), engine.verify()) == ({"n": 3}, 3, [])
