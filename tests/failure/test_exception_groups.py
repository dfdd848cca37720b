"""An error counts for what it is, though `asyncio.TaskGroup` or the like has put it in a group."""

import asyncio

import pytest
from support.graphs import graph_of
from support.tasks import at_once

from towpath import (
    DAG,
    CircuitBreaker,
    ContractError,
    Engine,
    Fatal,
    Retryable,
    RetryPolicy,
    Task,
    retry_policy,
)
from towpath.testing import Clock


def raising(*errors):
    async def child(error):
        raise error

    async def task(*_):
        async with asyncio.TaskGroup() as group:
            for error in errors:
                group.create_task(child(error))

    return task


def opens_groups(error):
    return isinstance(error, ExceptionGroup) and error.subgroup(KeyError) is not None


@pytest.mark.parametrize(
    ("errors", "policy", "attempts"),
    [
        ([Fatal()], at_once(2), 1),
        ([ConnectionError(), ExceptionGroup("inner", [Fatal()])], at_once(2), 1),
        ([ConnectionError()], at_once(2, retry_on=ConnectionError), 3),
        ([ConnectionError(), KeyError()], at_once(2, retry_on=ConnectionError), 1),
        ([OSError(), KeyError()], [at_once(2, retry_on=OSError), at_once(2, retry_on=KeyError)], 3),
        ([Retryable()], at_once(2, retry_on=KeyError), 3),
        ([KeyError()], at_once(2, retry_on=lambda it: isinstance(it, KeyError)), 3),
        ([KeyError()], at_once(2, retry_on=lambda it: not isinstance(it, KeyError)), 1),
        ([KeyError()], at_once(2, retry_on=opens_groups), 3),
        ([KeyError()], at_once(2, retry_on=lambda group: bool(group.subgroup(KeyError))), 3),
        ([OSError()], at_once(2, retry_on=lambda group: bool(group.subgroup(KeyError))), 1),
        ([KeyError()], at_once(2, retry_on=ExceptionGroup), 3),
        ([KeyError()], RetryPolicy(initial_interval=0, jitter=False), 1),
        ([ConnectionError()], RetryPolicy(initial_interval=0, jitter=False), 3),
    ],
)
def test_a_retry_goes_by_what_is_inside(errors, policy, attempts):
    run = Engine(":memory:").run(DAG([Task("a", raising(*errors), retry_policy=policy)]))
    assert run.tasks[0].attempts == attempts


def test_the_longest_delay_that_is_asked_for_counts():
    clock, task = Clock(), raising(Retryable(after="1h"), Retryable(after="2h"))
    run = Engine(":memory:", clock=clock).run(DAG([Task("a", task, retry_policy=retry_policy())]))
    assert round((run.wakes_at - clock.now()).total_seconds()) == 7200


@pytest.mark.parametrize(
    ("errors", "target"),
    [
        ([KeyError()], "key"),
        ([KeyError(), ExceptionGroup("inner", [KeyError()])], "key"),
        ([Fatal()], "fatal"),
        ([KeyError(), OSError()], "other"),
    ],
)
def test_an_error_edge_goes_by_what_is_inside(errors, target):
    builder = graph_of(">a", a=raising(*errors), key=None, fatal=None, other=None)
    for name, on in {"key": LookupError, "fatal": "fatal", "other": Exception}.items():
        builder.add_error_edge("a", name, on=on)
    assert builder.compile().invoke({"log": []}) == {"log": [target]}


def test_the_failure_names_what_is_inside():
    task = raising(Fatal("card refused"), ContractError("broken"))
    error = Engine(":memory:").run(DAG([Task("a", task, fallback=lambda: 1)])).error
    assert error.message.endswith("Fatal: card refused; ContractError: broken")
    assert error.kind == "contract"


def test_a_breaker_does_not_hold_a_fatal_error_against_the_service():
    breaker = CircuitBreaker("behind a group", failures=1)
    Engine(":memory:").run(DAG([Task("a", raising(Fatal()), breaker=breaker)]))
    assert breaker.state == "closed"
