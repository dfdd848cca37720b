from contextlib import suppress

import httpx
import pytest
from prometheus_client import CollectorRegistry, generate_latest
from support.processes import ROOT, TOWPATH, started

from towpath import (
    DAG,
    START,
    CircuitBreaker,
    Engine,
    MessagesState,
    StateGraph,
    Task,
    enable_metrics,
    get_runtime,
    interrupt,
    retry_policy,
)


@pytest.fixture
def registry():
    registry = CollectorRegistry()
    enable_metrics(registry=registry)
    return registry


@pytest.fixture
def growth(registry):
    """By how much a series has grown in this test."""

    def samples():
        return {
            (it.name, *it.labels.values()): it.value
            for family in registry.collect()
            for it in family.samples
        }

    before = samples()
    return lambda *series: samples()[series] - before.get(series, 0)


def test_attempts_are_counted_by_node_and_not_by_item(invoke, registry, growth):
    def fetch(n):
        assert growth("workflow_active_tasks") >= 2  # Itself, and the task around its flow.
        assert n or get_runtime().attempt > 1

    inner = DAG(
        [Task("ns", lambda: [0, 1, 2]), Task("fetch", fetch, for_each="ns")],
        on_failure=retry_policy(1, base_delay=0),
    )
    invoke(DAG([Task("etl", inner)], name="counted"))

    assert [
        growth("workflow_task_executions_total", "etl/fetch", it) for it in ("success", "failure")
    ] == [3, 1]
    assert growth("workflow_task_duration_seconds_count", "etl/fetch") == 4
    assert (
        growth("workflow_task_retries_total", "etl/fetch")
        == growth("workflow_runs_total", "counted", "succeeded")
        == 1
    )
    assert growth("workflow_active_tasks") == 0
    assert (
        b'workflow_task_executions_total{status="failure",task_name="etl/fetch"}'
        in generate_latest(registry)
    )


def test_a_wait_is_no_failure_and_a_run_is_counted_once(db, registry, growth):
    graph = (
        StateGraph(MessagesState)
        .add_node("ask", lambda _: interrupt("?"))
        .add_conditional_edges(START, lambda _: "ask")
    )
    engine, flow = Engine(db), graph.compile(name="asking")
    engine.run(flow).answer(None).resume().resume()
    engine.run(flow).cancel().cancel()
    assert [
        growth("workflow_task_executions_total", "ask", it) for it in ("success", "failure")
    ] == [1, 0]
    assert [growth("workflow_runs_total", "asking", it) for it in ("succeeded", "cancelled")] == [
        1,
        1,
    ]
    assert b"__start__" not in generate_latest(registry)


def test_a_time_out_fails_and_opens_a_breaker(gate, registry, growth):
    breaker = CircuitBreaker("metered", failures=1)
    with suppress(Exception):
        DAG([Task("hang", gate, timeout=0.01, breaker=breaker)]).invoke()
    assert growth("workflow_task_executions_total", "hang", "failure") == 1
    assert (
        registry.get_sample_value("workflow_breaker_state", {"breaker": "metered", "state": "open"})
        == 1
    )


def test_the_queue_is_read_from_the_journal(timed, clock, registry):
    def queue():
        return [
            registry.get_sample_value(f"workflow_queue_{it}", {"flow": "q"})
            for it in ("depth", "age_seconds")
        ]

    enable_metrics(Engine(":memory:"), registry=registry)
    enable_metrics(timed, registry=registry)
    flow = DAG([Task("t", int)], name="q")
    for _ in range(2):
        timed.submit(flow)
        clock.advance(30)
    assert queue() == [2, 60]
    timed.work(until_idle=True)
    assert queue() == [0, 0]


@pytest.mark.thorough
def test_a_worker_serves_its_metrics(tmp_path):
    app = ROOT / "tests/support/served_flows.py"
    with started(*TOWPATH, "worker", app, "--metrics-port", 0, cwd=tmp_path) as worker:
        address = next(line for line in worker.stdout if "Metrics" in line).split()[-1]
        text = httpx.get(address, verify=False, trust_env=False).text
    assert "workflow_active_tasks 0" in text and 'workflow_queue_depth{flow="order"} 0' in text
