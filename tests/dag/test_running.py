import asyncio
import contextvars
import threading

import pytest
from support.tasks import arguments, at_once, broken, failing, returning, statuses

from towpath import DAG, Fatal, Task, TowpathWarning, get_runtime


def test_results_are_passed_in_the_order_of_depends_on(invoke):
    async def b():
        return "b"

    flow = DAG(
        [
            Task("a", returning("a")),
            Task("b", b),
            Task("late", lambda: b()),
            Task("c", lambda x, y, n: (x, y, n), depends_on=["b", "a"], after=["late"]),
        ]
    )
    assert invoke(flow, {"n": 1}) == {"a": "a", "b": "b", "late": "b", "c": ("b", "a", 1)}


def test_an_empty_dag_succeeds(engine):
    assert engine.run(DAG()).result == {}


def test_a_branch_does_not_wait_for_an_unrelated_one(invoke):
    done = threading.Event()
    flow = DAG(
        [
            Task("slow", lambda: done.wait(30)),
            Task("a", returning(1)),
            Task("b", lambda: done.set(), after="a"),
        ]
    )
    assert invoke(flow)["slow"] is True


@pytest.mark.parametrize("width", [3, 32])
def test_as_many_run_at_once_as_max_concurrency_allows(invoke, width):
    together, running, seen = threading.Barrier(width, timeout=30), [], []

    def task():
        running.append(1)
        seen.append(len(running))
        together.wait()
        running.pop()

    options = {} if width == 32 else {"max_concurrency": width}
    invoke(DAG([Task(str(n), task) for n in range(width * 2)], **options))
    assert max(seen) == width


def test_a_failure_aborts_its_dependents_and_other_branches_finish(engine):
    flow = DAG(
        [
            Task("bad", broken),
            Task("child", arguments, depends_on="bad"),
            Task("other", returning(1)),
            Task("more", arguments, depends_on="other"),
        ],
        max_concurrency=1,
    )
    run = engine.run(flow)
    assert (run.status, run.result, run.state) == ("failed", None, {"other": 1, "more": (1,)})
    assert statuses(run)["child"] == "aborted"
    error = run.error
    assert (error.kind, error.task, error.type) == ("error", "bad", "ValueError")
    assert 'raise ValueError("broken")' in error.traceback
    assert "towpath" not in error.traceback.replace(broken.__code__.co_filename, "")


def test_invoke_raises_the_tasks_own_exception(invoke):
    with pytest.raises(ValueError, match="broken") as raised:
        invoke(DAG([Task("bad", broken), Task("fine", arguments)]))
    [note] = raised.value.__notes__
    assert note.startswith("During task with name 'bad' and id ")


def test_a_task_has_its_own_policy_or_else_the_flows(engine):
    shared, own = failing(3), failing(3)
    tasks = [Task("shared", shared), Task("own", own, retry_policy=at_once(1))]
    run = engine.run(DAG(tasks, on_failure=at_once(3)))
    assert [(t.status, t.attempts) for t in run.tasks] == [("completed", 4), ("aborted", 2)]
    assert run.error.message == "call 2"


def test_fatal_is_not_retried(invoke):
    task = failing(1, error=Fatal)
    with pytest.raises(Fatal):
        invoke(DAG([Task("a", task)], on_failure=at_once()))
    assert task.calls == 1


def test_a_retry_does_not_see_what_the_failed_attempt_changed(invoke):
    def spoil(items):
        items.append("spoiled")
        if get_runtime().attempt == 1:
            raise ConnectionError
        return items

    flow = DAG([Task("a", returning([1])), Task("b", spoil, depends_on="a")], on_failure=at_once())
    assert invoke(flow) == {"a": [1], "b": [1, "spoiled"]}


def test_a_change_in_place_that_is_not_returned_warns():
    flow = DAG([Task("a", returning([1])), Task("b", lambda a: a.append(2), depends_on="a")])
    with pytest.warns(TowpathWarning, match="'b' changed the list 'a'"):
        assert flow.invoke()["a"] == [1]


def test_with_no_journal_any_object_may_pass():
    lock = threading.Lock()
    flow = DAG([Task("a", returning(lock)), Task("b", arguments, depends_on="a")])
    assert flow.invoke()["b"] == (lock,)


def test_context_variables_reach_every_task_and_do_not_leak_back(invoke):
    user = contextvars.ContextVar("user")
    user.set("ada")

    def read():
        name = user.get()
        user.set("changed")
        return name

    async def aread():
        return read()

    tasks = [Task("a", read), Task("b", aread), Task("c", aread, after=["a", "b"])]
    assert set(invoke(DAG([*tasks, Task("d", read, after="c")])).values()) == {"ada"}
    assert user.get() == "ada"


def test_invoke_works_inside_a_running_loop():
    async def notebook():
        return DAG([Task("a", lambda: asyncio.sleep(0, "slept"))]).invoke()

    assert asyncio.run(notebook()) == {"a": "slept"}


def test_a_sync_task_does_not_block_the_callers_loop():
    turned = threading.Event()

    async def main():
        asyncio.get_running_loop().call_later(0.01, turned.set)
        return await DAG([Task("a", lambda: turned.wait(30))]).ainvoke()

    assert asyncio.run(main()) == {"a": True}


def test_the_runtime_tells_where_a_task_is(engine):
    def where():
        runtime = get_runtime()
        runtime.progress(1, 2)
        return runtime.run_id, runtime.task, runtime.attempt

    assert engine.run(DAG([Task("a", where)]), id="r").result == {"a": ("r", "a", 1)}
    with pytest.raises(RuntimeError, match="outside a task"):
        get_runtime()
