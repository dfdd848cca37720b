"""A program that leaves runs in every state, for an earlier release of Towpath to execute.

    python -m support.released_runs write|post|show LOCATION

It uses only the public API of the first release. Each piece of work that a task does adds a line
to the file `work` in the current folder, so that a test can tell what was done twice.
"""

import dataclasses
import json
import logging
import sys
import threading
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import towpath
from support.processes import wait_until
from support.stored_flows import State, napping, values
from towpath import (
    DAG,
    END,
    NOT_DONE,
    START,
    Command,
    Engine,
    RetryPolicy,
    Send,
    StateGraph,
    Task,
    effect,
    entrypoint,
    get_runtime,
    interrupt,
    sleep,
    task,
)
from towpath.agents import Price
from towpath.langgraph.store.base import Item
from towpath.langgraph.store.postgres import PostgresStore
from towpath.langgraph.store.sqlite import SqliteStore
from towpath.testing import Clock

WRITTEN_AT = datetime(2026, 1, 1, tzinfo=UTC)
IS_EARLIER_RELEASE = __name__ == "__main__"
HELD_RUNS = ("in task", "in effect", "in doubt", "compensating", "mailed answer", "mailed cancel")

_hanging = threading.Semaphore(0)


def work(name):
    with open("work", "a") as log:
        log.write(f"{get_runtime().run_id}: {name}\n")
    return name


def hang(name):
    """Do some work, which under the earlier release lasts until the process is killed."""
    work(name)
    if IS_EARLIER_RELEASE:
        _hanging.release()
        threading.Event().wait()
    return name


def fail(name):
    """Do some work, which fails under the earlier release."""
    work(name)
    if IS_EARLIER_RELEASE:
        raise ConnectionResetError("no reply")
    return name


def wait_for_cancel():
    """Last until the run is cancelled."""
    hang("middle")
    wait_until(get_runtime().check_cancelled)


def refuse():
    raise towpath.Fatal("refused")


def was_paid(key):
    return "found" if f"{get_runtime().run_id}: pay\n" in Path("work").read_text() else NOT_DONE


reserve = effect(
    lambda order: work("reserve"),
    name="released reserve",
    key=lambda order: f"{order}:stock",
    compensate=lambda _, order: work("release"),
)
book = effect(lambda: work("book"), name="released book", compensate=lambda _: hang("unbook"))
pay = effect(lambda: hang("pay"), name="released pay", reconcile=was_paid)
wire = effect(lambda: hang("wire"), name="released wire")
send = effect(lambda: fail("send"), name="released send")


def own_values():
    """Return a value of each kind among Towpath's own classes."""
    failure = towpath.Failure(towpath.FailureKind.TIMEOUT, "a", "TimeoutError", "late")
    question = towpath.Interrupt("ok?", "id")
    return [
        *(towpath.Fatal("no"), towpath.InvalidInputError("bad"), failure),
        *(towpath.RunStatus.WAITING, towpath.TaskStatus.SKIPPED, towpath.EffectStatus.UNKNOWN),
        *(Command(goto=Send("a", 1), update={"a": towpath.Overwrite(2)}), question),
        *(RetryPolicy(retry_on=()), towpath.TimeoutPolicy(run_timeout=1)),
        *(towpath.Budget(cost=2), towpath.Pruned(runs=1), Price(input=1, output=2)),
        towpath.Question(id="id", task="a", value="ok?"),
        towpath.Cancellation(by="ada", reason=None, at=WRITTEN_AT),
        towpath.TaskInfo(name="a", history=[towpath.AttemptInfo(number=1, started_at=WRITTEN_AT)]),
        towpath.StateSnapshot({}, ("a",), {}, None, None, None, (), (question,)),
        Item(value={}, key="a", namespace=("b",), created_at=WRITTEN_AT, updated_at=WRITTEN_AT),
    ]


def dag(name, middle, *others, first=lambda: work("first"), version=None, **options):
    """Return a DAG that goes from `first` through `middle` to `last`."""
    tasks = [
        Task("first", first),
        Task("middle", middle, **{"after": "first"} | options),
        Task("last", lambda middle: work("last") and middle, depends_on="middle"),
    ]
    return DAG([*tasks, *others], name=name, version=version)


def graph(name, middle, **options):
    """Return a graph that goes from `first` through `middle`, once for each of two Sends."""
    builder = StateGraph(State).add_edge(START, "first").add_edge("middle", "last")
    builder.add_node("first", lambda state: {"log": [work("first")], "scores": {"first": 1}})
    builder.add_conditional_edges("first", lambda state: [Send("middle", it) for it in "ab"])
    builder.add_node("middle", lambda item: {"log": [work(item) if item == "a" else middle()]})
    builder.add_node("last", lambda state: {"log": [work("last")], "scores": {"last": 2}})
    return builder.compile(name=name, **options)


def ask():
    return interrupt("ok?")


def logged():
    logging.getLogger("released").warning("kept")
    return work("middle")


def migrated(version, name):
    asking = Task(name, ask, after="first")
    return DAG([Task("first", lambda: work("first")), asking], name="migrated", version=version)


def counting():
    """Return a graph with so many steps that a prune cuts its run in the middle."""
    builder = StateGraph(State).add_edge(START, "count")
    builder.add_node("count", lambda state: {"scores": {"n": state["scores"].get("n", 0) + 1}})
    builder.add_conditional_edges("count", lambda it: END if it["scores"]["n"] == 300 else "count")
    return builder.compile(name="counting")


def flows():
    """Return the flows that an `Engine` runs. Most have one run, whose id is the flow's name."""
    hourly = RetryPolicy(initial_interval=3600, max_interval=3600, retry_on=ConnectionError)
    inner = DAG([Task("before", lambda: work("before")), Task("ask", ask, after="before")])
    each = {"for_each": "first", "after": (), "first": lambda: work("first") and ["a", "b"]}
    flows = [
        dag("plain", logged),
        DAG([Task("own", own_values), Task("others", values)], name="values"),
        dag("failed", lambda: fail("middle")),
        dag("question", lambda: interrupt("ok?", response_schema={"type": "string"})),
        dag("cancelled", ask, first=lambda: reserve("cancelled")),
        dag("sleep", lambda: sleep("1h") and work("middle")),
        dag("retry timer", lambda: fail("middle"), retry_policy=hourly),
        dag("nested", inner),
        dag("for_each", lambda item: work(item) if item == "a" else ask(), **each),
        dag("needs attention", lambda: send()),
        dag("order", lambda: reserve("shared")),
        dag("in task", lambda: hang("middle")),
        dag("in effect", lambda: pay()),
        dag("in doubt", lambda: wire()),
        dag("compensating", refuse, first=lambda: (book(), reserve("undone"))),
        dag("mailed answer", ask, Task("slow", lambda: hang("slow"), after="first")),
        dag("mailed cancel", wait_for_cancel, first=lambda: reserve("mailed")),
        graph("graph", lambda: work("b")),
        graph("graph failed", lambda: fail("b")),
        graph("graph question", ask),
        graph("breakpoint", lambda: work("b"), interrupt_before=["last"]),
        migrated(2, "confirm"),
        napping(),
    ]
    return {it.name: it for it in flows}


def saved_flows(saver):
    """Return the flows that are called with `invoke`, by their threads."""

    @task
    def first():
        return work("first")

    @entrypoint(checkpointer=saver)
    def functional(input):
        return [first().result(), ask()]

    chat = StateGraph(State).add_node("inner", graph("inner", ask)).add_edge(START, "inner")
    return {
        "chat": chat.compile(checkpointer=saver),
        "edited": graph("edited", lambda: work("b"), checkpointer=saver, interrupt_before=["last"]),
        "pruned": graph("pruned", lambda: work("b"), checkpointer=saver),
        "functional": functional,
        "killed": graph("killed", lambda: hang("b"), checkpointer=saver),
    }


def on(thread):
    return {"configurable": {"thread_id": thread}, "max_concurrency": 1}


@contextmanager
def opened(location, clock):
    """Yield an engine, the flows that use a saver, and a store, all on one database."""
    is_postgres = location.startswith("postgresql:")
    saver_class = towpath.PostgresSaver if is_postgres else towpath.SqliteSaver
    with (
        Engine(location, flows=flows().values(), clock=clock, lease="1h") as engine,
        saver_class.from_conn_string(location) as saver,
        (PostgresStore if is_postgres else SqliteStore).from_conn_string(location) as store,
    ):
        yield engine, saved_flows(saver), store


def write(location):
    """Leave runs in every state, print which Towpath wrote them, and wait to be killed."""
    with opened(location, Clock(WRITTEN_AT)) as (engine, saved, store):
        pruned = saved["pruned"]
        pruned.invoke({"log": ["1"]}, on("pruned"))
        first_end = pruned.get_state(on("pruned")).config
        pruned.invoke({"log": ["2"]}, on("pruned"))
        pruned.invoke({"log": ["3"]}, on("pruned") | first_end)  # A prune can cut at a branch.
        with Engine(location) as pruning:
            pruning.run(counting(), id="shortened", config={"recursion_limit": 1000})
            assert pruning.prune(older_than=0, keep_checkpoints=2).checkpoints
        for thread in ("chat", "edited", "functional"):
            saved[thread].invoke({"log": []}, on(thread))
        saved["edited"].update_state(on("edited"), {"log": ["edit"]}, as_node="middle")

        for name in sorted(flows().keys() - {*HELD_RUNS, "migrated"}):
            engine.run(name, {}, id=name)
        engine.submit("plain", id="queued", by="ada")
        engine.run("failed", id="retried").retry(by="ada")
        engine.run("question", id="answered").answer("early", by="ada")
        engine.get("cancelled").cancel(by="ada", reason="late").resume()
        engine.get("plain").fork("last", {"middle": "forked"}, id="fork")
        engine.get("graph").fork(1, {"log": ["forked"]}, id="graph fork")
        with Engine(location, clock=Clock(WRITTEN_AT)) as earlier:
            run = earlier.run(migrated(1, "check"), id="migrated")
            run.migrate(migrated(2, "confirm"), rename={"check": "confirm"}, by="ada")
        engine.schedule(flows()["plain"], "0 1 * * *", name="nightly")
        store.put(("users", "ada"), "likes", {"tea": (1,), "status": towpath.RunStatus.FAILED})

        for name in HELD_RUNS:
            in_background(engine.run, name, id=name)
        in_background(saved["killed"].invoke, {"log": []}, on("killed"), durability="sync")
        for _ in range(len(HELD_RUNS) + 1):
            assert _hanging.acquire(timeout=60)
        wait_until(lambda: engine.get("mailed answer").questions)
        print(towpath.__file__, flush=True)
        threading.Event().wait()


def post(location):
    """Cancel one run and answer another. Both calls wait for ever, since the owner is frozen."""
    engine = Engine(location, clock=Clock(WRITTEN_AT))
    in_background(engine.get("mailed cancel").cancel, by="ada", reason="by mail")
    engine.get("mailed answer").answer("by mail", by="ada")


def show(location):
    """Print as JSON all that the public API tells of the database."""
    of_run = "id thread flow status version created_at scheduled_at wakes_at result state error"
    of_run += " cancellation effects tasks questions logs"
    with opened(location, Clock(WRITTEN_AT)) as (engine, saved, store):
        shown = {
            f"run {run.id}": {name: getattr(run, name) for name in of_run.split()}
            | {"events": [(event, event.changes) for event in run.events()]}
            for run in engine.runs(limit=None)
        }
        shown["order of runs"] = [*shown]
        for thread, flow in saved.items():
            shown[f"state of {thread}"] = flow.get_state(on(thread), subgraphs=True)
            shown[f"history of {thread}"] = [*flow.get_state_history(on(thread))]
        for name, it in engine.schedules().items():
            shown[f"schedule {name}"] = it.flow, it.when, it.paused, it.next_times()
        shown["items"] = store.search(("users",))
    print(json.dumps(plain(shown)))


def plain(value):
    """Return a value as JSON's types, with the class and the public fields of each record."""
    if dataclasses.is_dataclass(type(value)):
        fields = [it.name for it in dataclasses.fields(value) if not it.name.startswith("_")]
    else:
        fields = getattr(type(value), "_fields", None)
    if fields is not None:
        return {"class": type(value).__name__} | {it: plain(getattr(value, it)) for it in fields}
    if isinstance(value, dict):
        return {repr(key): plain(it) for key, it in value.items()}
    if isinstance(value, list | tuple):
        return [type(value).__name__, *map(plain, value)]
    return value.__name__ if isinstance(value, type) else repr(value)


def in_background(function, *args, **kwargs):
    threading.Thread(target=function, args=args, kwargs=kwargs, daemon=True).start()


if __name__ == "__main__":
    {"write": write, "post": post, "show": show}[sys.argv[1]](sys.argv[2])
