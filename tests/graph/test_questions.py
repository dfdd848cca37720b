"""Questions and breakpoints, where Towpath goes further than LangGraph."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.graphs import THREAD, asks, graph_of, saved

from towpath import (
    AlreadyAnswered,
    Command,
    Engine,
    IncompatibleFlowError,
    InMemorySaver,
    InvalidInputError,
    SqliteSaver,
    UnknownInterruptError,
    entrypoint,
    interrupt,
    task,
)


def paused(saver=None, **nodes):
    graph = graph_of(">q", **{"q": asks("q")} | nodes).compile(saver or InMemorySaver())
    return graph, graph.invoke({}, THREAD)["__interrupt__"][0]


@pytest.mark.parametrize("caught", [Exception, BaseException])
def test_catching_the_pause_does_not_swallow_it(caught):
    def node(state):
        try:
            return {"log": [interrupt("?")]}
        except caught:
            return {"log": ["swallowed"]}

    graph, _ = paused(q=node)
    assert graph.invoke(Command(resume="yes"), THREAD) == {"log": ["yes"]}


def test_none_is_an_answer():
    assert paused()[0].invoke(Command(resume=None), THREAD) == {"log": [None]}


def test_an_answer_to_an_unknown_id_raises_and_changes_nothing():
    graph, question = paused()
    with pytest.raises(UnknownInterruptError, match=question.id):
        graph.invoke(Command(resume={question.id: 1, "0" * 32: 2}), THREAD)
    assert graph.get_state(THREAD).interrupts == (question,)


def test_the_second_question_is_asked_again_and_not_given_the_first_answer(invoke):
    graph, first = paused(q=asks("q", times=2))
    [second] = invoke(graph, Command(resume=1), THREAD)["__interrupt__"]
    assert invoke(graph, None, THREAD)["__interrupt__"] == [second]
    assert invoke(graph, Command(resume={first.id: 1, second.id: 2}), THREAD) == {"log": [1, 2]}
    with pytest.raises(AlreadyAnswered):
        invoke(graph, Command(resume={first.id: "late"}), THREAD)


@pytest.mark.parametrize("questions", [1, 2])
def test_of_two_answers_at_once_one_wins(location, questions):
    has_answer, loser_is_done = threading.Event(), threading.Event()

    def node(state):
        answer = interrupt("first?")
        has_answer.set()
        loser_is_done.wait(30)
        return {"log": [answer, *(interrupt("second?") for _ in range(questions - 1))]}

    graph, _ = paused(SqliteSaver(location), q=node)
    with ThreadPoolExecutor(1) as pool:
        winner = pool.submit(graph.invoke, Command(resume="ada"), THREAD)
        has_answer.wait(30)
        with pytest.raises(AlreadyAnswered):
            graph.invoke(Command(resume="bob"), THREAD)
        loser_is_done.set()
    assert ("__interrupt__" in winner.result()) == (questions == 2)


def test_calls_that_ask_side_by_side_each_get_their_own_answer():
    ask = task(name="ask")(lambda n: (n, interrupt(n)))
    flow = entrypoint(InMemorySaver())(lambda n: [it.result() for it in [*map(ask, range(n))]])
    result = flow.invoke(3, THREAD)
    while isinstance(result, dict):
        result = flow.invoke(Command(resume=result["__interrupt__"][0].value * 10), THREAD)
    assert result == [(0, 0), (1, 10), (2, 20)]


def test_a_question_inside_a_task_group_pauses():
    async def ask():
        return interrupt("?")

    async def node(state):
        async with asyncio.TaskGroup() as group:
            asking = group.create_task(ask())
        return {"log": [asking.result()]}

    assert paused(q=node)[0].invoke(Command(resume=1), THREAD) == {"log": [1]}


def test_an_unrecorded_subgraph_starts_again_and_keeps_its_answers():
    graph, _ = paused(q=graph_of(">x", "x>i", i=asks("i", times=2)).compile(False))
    graph.invoke(Command(resume=1), THREAD)
    assert graph.invoke(Command(resume=2), THREAD) == {"log": ["x", 1, 2]}


def test_answering_a_node_that_was_renamed_names_it_and_keeps_the_question():
    graph, question = paused()
    with pytest.raises(IncompatibleFlowError, match="'q'"):
        graph_of(">r").compile(graph.checkpointer).invoke(Command(resume=1), THREAD)
    assert graph.invoke(Command(resume={question.id: 2}), THREAD) == {"log": [2]}


def test_breakpoints_with_no_checkpointer_keep_each_callers_runs_apart():
    graph = graph_of(">a", "a>b").compile(interrupt_before=["b"])
    all_paused = threading.Barrier(4)

    def call(n):
        graph.invoke({"n": -1})
        graph.invoke({"n": n})
        all_paused.wait(30)
        return graph.get_state().next, graph.invoke(None)

    async def acall(n):
        await graph.ainvoke({"n": n})
        await asyncio.sleep(0)
        return (await graph.aget_state()).next, await graph.ainvoke(None)

    async def acalls():
        return await asyncio.gather(*map(acall, range(4)))

    expected = [(("b",), {"log": ["a", "b"], "n": n}) for n in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(call, range(4))) == expected
    assert asyncio.run(acalls()) == expected
    with pytest.raises(InvalidInputError, match="no input from this thread"):
        graph.invoke(None)
    graph.invoke({}, THREAD)
    assert graph.invoke(None, THREAD) == {"log": ["a", "b"]}


def test_a_breakpoint_in_a_subgraph_is_not_passed_unseen_after_a_crash():
    deepest, crashes = graph_of(">x", "x>y").compile(interrupt_before=["y"]), [KeyboardInterrupt]
    inner = graph_of(">d", d=deepest).compile()

    def node(state):
        try:
            return inner.invoke({})
        finally:
            if crashes:
                raise crashes.pop()

    graph = saved(graph_of(">s", s=node))
    with pytest.raises(KeyboardInterrupt):
        graph.invoke({"n": 1}, THREAD)
    assert graph.invoke(None, THREAD)["log"] == []
    assert graph.invoke(None, THREAD)["log"] == ["x", "y"]


def test_a_second_answer_does_not_go_to_a_question_that_nobody_has_seen(db):
    graph, _ = paused(SqliteSaver(db), q=asks("q", times=2))
    Engine(db).runs()[0].answer("ada")
    with pytest.raises(AlreadyAnswered):
        graph.invoke(Command(resume="bob"), THREAD)
    assert graph.invoke(Command(resume="ada"), THREAD)["__interrupt__"][0].value == "q1?"


@pytest.mark.parametrize("by_id", [False, True])
def test_an_update_inside_a_subgraph_keeps_answers_with_their_questions(by_id):
    graph, _ = paused(q=graph_of(">x", "x>i", i=asks("i", times=2)).compile())
    [second] = graph.invoke(Command(resume="one"), THREAD)["__interrupt__"]
    graph.update_state(graph.get_state(THREAD).tasks[0].state, {"n": 1})
    answer = {second.id: "two"} if by_id else "two"
    assert graph.invoke(Command(resume=answer), THREAD)["log"] == ["x", "one", "two"]
