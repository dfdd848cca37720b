"""Fallbacks, error handlers and error edges."""

import pytest
from support.graphs import THREAD, asks, graph_of, saved
from support.tasks import arguments, at_once, broken, failing, forever, returning, statuses

from towpath import (
    DAG,
    Budget,
    Command,
    Engine,
    Fatal,
    InvalidFlowError,
    NodeError,
    RetryPolicy,
    Send,
    Task,
    get_runtime,
    interrupt,
    task,
)


def raising(error):
    def node(state):
        raise error

    return node


def test_a_fallback_gets_the_same_arguments_once_retries_are_spent(start):
    main = failing(9)

    async def fallback(rows, region="eu"):
        return rows, region, str(get_runtime().error.error)

    flow = DAG(
        [
            Task("rows", returning([1])),
            Task(
                "a",
                lambda rows, region: main(),
                depends_on="rows",
                retry_policy=at_once(2),
                fallback=fallback,
            ),
            Task("next", arguments, depends_on="a"),
        ]
    )
    run = start(flow, {"region": "us"})
    assert run.result["next"] == (([1], "us", "call 3"),)
    assert [it.stand_in for it in run.tasks[1].history] == [None, None, None, "fallback"]


def test_a_fallback_may_name_its_parameters_as_it_likes():
    flow = DAG()
    flow.task(lambda: 1, name="one")
    flow.task(lambda one, size: 1 / 0, name="a", fallback=lambda x, y: (x, y))
    assert flow.invoke({"size": 2})["a"] == (1, 2)
    with pytest.raises(InvalidFlowError, match=r"fallback of task 'a'.*does not fit"):
        DAG([Task("a", lambda size: 1, fallback=lambda: 2)])


def test_a_failed_fallback_fails_the_task_and_a_retry_starts_with_the_task_again(engine):
    run = engine.run(DAG([Task("a", failing(1), fallback=broken)]))
    assert run.error.message == "broken"
    assert run.retry().resume().result == {"a": "ok"}


def test_each_item_and_a_nested_flow_can_fall_back(engine):
    inner = DAG([Task("x", lambda items: 1 / 0)])
    flow = DAG(
        [
            Task("items", returning([1, 0])),
            Task("each", lambda n: 1 / n, for_each="items", fallback=returning("none")),
            Task("flow", inner, depends_on="items", fallback=lambda input: input),
            Task("other", inner, depends_on="items", fallback=DAG([Task("x", lambda items: 2)])),
        ]
    )
    result = engine.run(flow).result
    assert result["each"] == [1.0, "none"]
    assert (result["flow"], result["other"]) == ({"items": [1, 0]}, {"x": 2})


def test_a_node_with_a_fallback_keeps_its_edges_and_joins(invoke):
    rescued = (broken, {"fallback": lambda state: {"log": ["spare"]}})
    graph = graph_of(">a", ">b", "a+b>c", a=rescued).compile()
    assert invoke(graph, {}) == {"log": ["spare", "b", "c"]}


def test_a_fallback_has_calls_of_its_own():
    double = task(lambda n: 2 * n)
    node = (
        lambda state: broken(double(1).result()),
        {"fallback": lambda state: {"n": double(5).result()}},
    )
    assert saved(graph_of(">a", a=node)).invoke({}, THREAD)["n"] == 10


def test_a_finished_handler_does_not_run_again_on_resume(db):
    calls = []

    def handler(state, error: NodeError):
        calls.append(error)
        return Command(update={"log": ["handled"]}, goto="c")

    builder = graph_of(
        ">a", ">b", "a>never", a=(broken, {"error_handler": handler}), b=asks("b"), c=None
    )
    Engine(db).run(builder.compile(), id="r")
    run = Engine(db, flows=[builder.compile()]).get("r").answer("yes").resume()
    assert (run.result["log"], len(calls)) == (["handled", "yes", "c"], 1)


def test_a_handler_that_is_resumed_sees_the_same_error_and_the_node_does_not_run_again(db):
    main = failing(9, error=KeyError)

    def handler(state, error: NodeError):
        return {"log": [interrupt("what now?"), error.node, repr(error.error)]}

    graph = graph_of(">a", a=(main, {"error_handler": handler})).compile()
    run = Engine(db).run(graph).answer("skip").resume()
    assert (run.result["log"], main.calls) == (["skip", "a", "KeyError('call 1')"], 1)


@pytest.mark.parametrize(
    ("node", "options", "target"),
    [
        (raising(KeyError()), {}, "KeyError"),
        (raising(IndexError()), {}, "LookupError"),
        (raising(OSError()), {"retry_policy": at_once(1)}, "retries_exhausted"),
        (raising(Fatal()), {"retry_policy": at_once(1)}, "fatal"),
        (raising(ValueError()), {"retry_policy": RetryPolicy()}, "fatal"),
        (forever, {"timeout": 0.01}, "timeout"),
        (lambda state: get_runtime().spend(2), {}, "budget"),
    ],
)
def test_the_narrowest_error_edge_is_taken_in_place_of_the_others(start, node, options, target):
    causes = [Exception, "retries_exhausted", "fatal", "timeout", "budget", LookupError, KeyError]
    names = [getattr(on, "__name__", on) for on in causes]
    builder = graph_of(">a", "a>next", a=(node, options), **dict.fromkeys(names))
    for name, on in zip(names, causes, strict=True):
        builder.add_error_edge("a", name, on=on)
    run = start(builder.compile(budget=Budget(cost=1)))
    assert (run.result, statuses(run)["a"]) == ({"log": [target]}, "aborted")


def test_a_failure_that_no_edge_matches_fails_the_run():
    builder = graph_of(">a", a=broken, b=None).add_error_edge("a", "b", on=[KeyError, "timeout"])
    with pytest.raises(ValueError, match="broken"):
        builder.compile().invoke({})


def test_the_target_is_told_of_the_error_after_a_resume_and_its_edges_go_on(db):
    def catch(state, error: NodeError):
        return {"log": [interrupt("?"), error.node, repr(error.error)]}

    builder = graph_of(">a", ">b", "catch>last", a=broken, b=asks("b"), catch=catch)
    run = Engine(db).run(builder.add_error_edge("a", "catch").compile())
    run.answer(1).resume().answer(2).resume()
    assert run.result["log"] == [1, 2, "a", "ValueError('broken')", "last"]


def test_failed_sends_lead_to_their_target_once():
    builder = graph_of(work=lambda n: {"log": [1 / n]}, catch=None).add_error_edge("work", "catch")
    builder.add_conditional_edges("__start__", lambda _: [Send("work", n) for n in (0, 1, 0)])
    assert builder.compile().invoke({}) == {"log": [1.0, "catch"]}


def test_error_edges_are_drawn():
    builder = graph_of(">a", b=None).add_error_edge("a", "b", on=["timeout", KeyError])
    assert "on timeout, KeyError" in builder.compile().get_graph().draw_mermaid()


@pytest.mark.parametrize(
    ("edge", "on", "problem"),
    [
        (("a", "b"), "timeuot", "Did you mean 'timeout'"),
        (("a", "b"), [], "cannot be on"),
        (("a", "b"), [KeyError, KeyError], "already has an error edge on KeyError"),
        (("a", "bb"), "fatal", "unknown node `bb`"),
        (("aa", "b"), "fatal", "unknown node 'aa'"),
        (("a", "__end__"), "fatal", "between two nodes"),
    ],
)
def test_a_bad_error_edge_is_refused(edge, on, problem):
    with pytest.raises(InvalidFlowError, match=problem):
        graph_of(">a", b=None).add_error_edge(*edge, on=on).compile()
