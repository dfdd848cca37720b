"""The order of an instrument's hooks, and what follows when one raises."""

import asyncio

import pytest
from langchain_core.callbacks import AsyncCallbackHandler

from towpath import DAG, Engine, Task, effect, get_runtime, get_stream_writer
from towpath.runtime.instruments import Instrument, instrumented


def recording(calls, prefix="", raises_in=None):
    """Return an instrument that notes the name of each hook that is called, and raises in one."""

    def hook(name):
        def call(*_):
            calls.append(prefix + name)
            if name == raises_in:
                raise KeyError(name)

        return call

    names = [it for it in dir(Instrument) if it[0] != "_" and callable(getattr(Instrument, it))]
    return type(
        "Recording", (Instrument,), {it: hook(it) for it in names} | {"is_run_wide": True}
    )()


@effect(name="instrumented")
def send():
    return 1


def work():
    get_runtime().progress(1)
    get_stream_writer()("chunk")
    return send()


@pytest.mark.parametrize("is_async", [False, True])
def test_the_hooks_of_a_call_come_in_their_documented_order(is_async):
    calls, flow = [], DAG([Task("work", work)])
    with instrumented(recording(calls)):
        asyncio.run(flow.ainvoke()) if is_async else flow.invoke()
    assert calls == [
        *["call_started", "flow_created", "flow_opened", "events_committed", "attempt_started"],
        *["progress_reported", "chunk_written", "effect_returned", "attempt_ended"],
        *["task_ended", "attempt_settled", "events_committed", "call_ended"],
    ]


def test_a_run_wide_instrument_sees_nested_flows_but_only_the_outer_call():
    calls = []
    with instrumented(recording(calls)):
        DAG([Task("outer", DAG([Task("inner", lambda: 1)]))]).invoke()
    counts = [calls.count(it) for it in ("call_started", "flow_opened", "attempt_ended")]
    assert counts == [1, 2, 2]


def test_a_hook_that_raises_fails_the_attempt_and_the_instruments_before_it_still_end():
    calls = []
    first, second = recording(calls, "1 "), recording(calls, "2 ", raises_in="attempt_started")
    with instrumented(first), instrumented(second), pytest.raises(KeyError):
        DAG([Task("work", lambda: calls.append("the attempt's body"))]).invoke()
    assert [it for it in calls if "attempt" in it] == [
        *["1 attempt_started", "2 attempt_started", "1 attempt_ended"],
        *["1 attempt_settled", "2 attempt_settled"],
    ]


def test_a_hook_of_the_driver_that_raises_leaves_the_run_resumable():
    calls, engine = [], Engine(":memory:")
    with instrumented(recording(calls, raises_in="events_committed")), pytest.raises(KeyError):
        engine.run(DAG([Task("work", lambda: 1)]), id="a")
    assert calls[-1] == "call_stopped"
    assert engine.get("a").resume().result == {"work": 1}


def test_async_callbacks_are_awaited_around_sync_and_async_tasks():
    calls = []

    class Slow(AsyncCallbackHandler):
        async def on_chain_start(self, *_, name, **details):
            await asyncio.sleep(0.001)
            calls.append(f"start {name}")

        async def on_chain_end(self, *_, **details):
            await asyncio.sleep(0.001)
            calls.append("end")

    async def second():
        calls.append("b")

    flow = DAG([Task("a", lambda: calls.append("a")), Task("b", second, after="a")], name="flow")
    asyncio.run(flow.ainvoke(None, {"callbacks": [Slow()]}))
    assert calls == ["start flow", "start a", "a", "end", "start b", "b", "end", "end"]
