"""The mistakes of a move from LangGraph, each of which is told its own fix."""

import subprocess
import sys

import pytest
from langgraph.checkpoint.sqlite import SqliteSaver as TheirSaver
from langgraph.graph import StateGraph as TheirGraph
from support.processes import environment

from towpath import (
    START,
    AlreadyAnswered,
    Command,
    Engine,
    InMemorySaver,
    StateGraph,
    TowpathWarning,
    interrupt,
)
from towpath.langgraph.checkpoint.sqlite import SqliteSaver
from towpath.langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

THREAD = {"configurable": {"thread_id": "t"}}
THEIRS = TheirGraph(dict).add_node("a", lambda state: {}).add_edge(START, "a")


def test_what_is_taken_for_a_saver():
    builder = StateGraph(dict).add_node("a", lambda state: {}).add_edge(START, "a")
    with TheirSaver.from_conn_string(":memory:") as theirs:
        for wrong, fix in [
            (InMemorySaver, r"not the class: InMemorySaver\("),
            (SqliteSaver.from_conn_string(":memory:"), "`with ... as saver`"),
            (AsyncSqliteSaver.from_conn_string(":memory:"), "`async with ... as saver`"),
            (theirs, r"saver of LangGraph itself.*install\(\)"),
            ("runs.db", r"Pass InMemorySaver\(\)"),
        ]:
            with pytest.raises(TypeError, match=fix):
                builder.compile(checkpointer=wrong)


def test_an_engine_is_given_a_graph_of_langgraph_itself():
    with Engine(":memory:") as engine, pytest.raises(TypeError, match=r"itself.*install\(\)"):
        engine.run(THEIRS.compile(), {})


def test_the_warning_of_threads_not_imported_points_at_the_users_line(tmp_path):
    path = str(tmp_path / "old.db")
    with TheirSaver.from_conn_string(path) as theirs:
        THEIRS.compile(theirs).invoke({}, THREAD)
    with (
        pytest.warns(TowpathWarning, match="import_threads") as caught,
        SqliteSaver.from_conn_string(path),
    ):
        pass

    assert {it.filename for it in caught} == {__file__}


def test_an_answer_that_has_failed_its_node_can_be_given_anew():
    builder = StateGraph(dict).add_node("a", lambda state: interrupt("Pay?") | {})
    graph = builder.add_edge(START, "a").compile(InMemorySaver())
    graph.invoke({}, THREAD)
    with pytest.raises(TypeError):
        graph.invoke(Command(resume=True), THREAD)
    with pytest.raises(AlreadyAnswered, match="To be asked again"):
        graph.invoke(Command(resume={"paid": 1}), THREAD)
    graph.invoke(None, graph.get_state(THREAD).config)

    assert graph.invoke(Command(resume={"paid": 1}), THREAD) == {"paid": 1}


@pytest.mark.thorough
def test_an_import_under_the_alias(tmp_path):
    (tmp_path / "move.py").write_text(
        "from langgraph.func import entrypoint\nfrom towpath.langgraph import import_threads\n"
        "import_threads(entrypoint()(lambda input: input), 'runs.db')"
    )
    command = [sys.executable, "-m", "towpath.langgraph", "move.py"]
    done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)

    assert "The alias is on" in done.stderr
