import asyncio
import threading

import pytest
from support.tasks import arguments, broken, forever, returning, statuses

from towpath import DAG, Task

SOURCES = [
    Task("one", returning(1)),
    Task("two", returning(2), after="one"),
    Task("skipped", returning(3), when=lambda: False),
    Task("failed", broken),
    Task("excused", broken, optional=True),
]


@pytest.mark.parametrize(
    ("depends_on", "join", "expected"),
    [
        ("one two", None, (1, 2)),
        ("one skipped", None, (1, None)),
        ("skipped", None, "skipped"),
        ("one failed", None, "aborted"),
        ("one excused", None, (1, None)),
        ("excused", None, (None,)),
        ("one two", "all", (1, 2)),
        ("one skipped", "all", "skipped"),
        ("one excused", "all", (1, None)),
        ("skipped failed", "all", "aborted"),
        ("failed skipped two", "any", (None, None, 2)),
        ("excused two", "any", (None, 2)),
        ("skipped", "any", "skipped"),
        ("skipped failed", "any", "aborted"),
        ("one failed two", 2, (1, None, 2)),
        ("one skipped", 2, "skipped"),
        ("one failed skipped", "always", (1, None, None)),
    ],
)
def test_how_dependencies_ended_decides_the_task(engine, depends_on, join, expected):
    join_task = Task("join", arguments, depends_on=depends_on.split(), join=join)
    run = engine.run(DAG([*SOURCES, join_task]))
    assert run.state.get("join", statuses(run)["join"]) == expected


def test_always_cleans_up_and_the_run_still_fails(engine):
    run = engine.run(DAG([Task("a", broken), Task("tidy", arguments, after="a", join="always")]))
    assert (run.status, run.state) == ("failed", {"tidy": ()})


def test_an_optional_failure_does_not_fail_the_run(invoke):
    flow = DAG([Task("a", broken, optional=True), Task("b", arguments, depends_on="a")])
    assert invoke(flow) == {"b": (None,)}


def test_a_race_cancels_the_losers_that_nothing_else_needs(engine):
    race_is_over = threading.Event()
    flow = DAG(
        [
            Task("winner", returning("won")),
            Task("loser", forever),
            Task("needed", lambda: race_is_over.wait(30)),
            Task("race", arguments, depends_on=["loser", "winner", "needed"], join="any"),
            Task("signal", lambda: race_is_over.set(), after="race"),
            Task("user", arguments, depends_on="needed"),
        ]
    )
    run = engine.run(flow)
    assert (run.result["race"], run.result["user"]) == ((None, "won", None), (True,))
    assert statuses(run)["loser"] == "cancelled"


def test_an_async_loser_has_cleaned_up_when_invoke_returns(invoke):
    has_begun, cleaned = threading.Event(), []

    async def loser():
        try:
            has_begun.set()
            await forever()
        finally:
            await asyncio.sleep(0)
            cleaned.append(True)

    tasks = [Task("a", loser), Task("b", lambda: has_begun.wait(30))]
    invoke(DAG([*tasks, Task("race", arguments, after=["a", "b"], join="any")]))
    assert cleaned


def test_a_sync_loser_does_not_hold_the_run_up(invoke):
    release = threading.Event()
    tasks = [Task("a", lambda: release.wait()), Task("b", returning(1))]
    result = invoke(DAG([*tasks, Task("race", arguments, depends_on=["a", "b"], join="any")]))
    release.set()
    assert result == {"b": 1, "race": (None, 1)}


@pytest.mark.parametrize("when", [lambda x, y: x > y, lambda b: b == 1, lambda *r: r == (2, 1)])
def test_when_gets_the_results_in_order_or_by_name(when):
    tasks = [Task("a", returning(1)), Task("b", returning(2))]
    assert "c" not in DAG([*tasks, Task("c", arguments, depends_on=["a", "b"], when=when)]).invoke()


def test_a_condition_that_raises_fails_its_task(engine):
    run = engine.run(DAG([Task("a", arguments, when=lambda: 1 / 0)]))
    assert (run.error.task, run.error.type) == ("a", "ZeroDivisionError")
