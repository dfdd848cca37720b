"""`@task`, where Towpath goes further than LangGraph."""

import asyncio
from functools import partial

import pytest
from support.graphs import THREAD
from support.tasks import broken

from towpath import Engine, InMemorySaver, TowpathWarning, entrypoint, task
from towpath.langgraph.config import get_config

double = task(name="double")(lambda n: 2 * n)


def test_invoke_works_inside_a_running_loop():
    async def cell():
        return entrypoint()(lambda n: double(n).result()).invoke(2)

    assert asyncio.run(cell()) == 4


def test_a_failure_that_nobody_takes_warns(invoke):
    async def forgets(_):
        task(broken)()

    for function in (forgets, lambda _: task(broken)() and None):
        with pytest.warns(TowpathWarning, match="never took the result.*broken"):
            invoke(entrypoint(InMemorySaver())(function), 1, THREAD)


def test_calls_are_tasks_of_the_run(db):
    def total(input):
        return sum(call.result() for call in [*map(double, input["numbers"])])

    run = Engine(db).run(entrypoint()(total), {"numbers": [1, 2]})
    assert (run.result, sorted(it.name for it in run.tasks)) == (
        6,
        ["total", "total/double[0]", "total/double[1]"],
    )
    assert {it.status for it in run.tasks} == {"completed"}


def test_a_partial_is_shown_by_its_function_and_stored_as_released_runs_have_it():
    def scope(_):
        return get_config()["configurable"]["checkpoint_ns"]

    flow = entrypoint(InMemorySaver())(lambda _: task(partial(scope, 0))().result())
    stored = next(flow.stream(0, THREAD))["scope"]
    assert "partial[0]|partial:" in stored and "scope" not in stored
