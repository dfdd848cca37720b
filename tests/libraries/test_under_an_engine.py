"""LangChain's agents with engines, workers, effects and kills."""

import subprocess
from pathlib import Path

import pytest
from langchain_core.messages import AIMessage
from support.aliased import ALIASED, QUIET
from support.processes import ROOT, environment

from towpath import Engine

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent
WORK = """
from libraries.mcp_agents import agent, react
from towpath import Engine

with Engine("runs.db", flows=[agent, react]) as engine:
    for name in ("agent", "react"):
        engine.submit(name, {"messages": "Who am I?"}, id=name)
    engine.work(until_idle=True)
"""


def test_a_worker_runs_agents_with_mcp_tools_and_async_wrappers(tmp_path):
    (tmp_path / "work.py").write_text(WORK)

    subprocess.run([*ALIASED, "work.py"], cwd=tmp_path, env=environment(**QUIET), check=True)

    with Engine(tmp_path / "runs.db") as engine:
        for name in ("agent", "react"):
            assert engine.get(name).error is None
            last = engine.get(name).result["messages"][-1]
            assert (type(last), last.text) == (AIMessage, "You are ada")


@pytest.mark.parametrize("marks", ["not server", pytest.param("server", marks=pytest.mark.server)])
def test_the_cases_that_need_the_alias(marks):
    options = "-q", "-p", "no:cacheprovider", "--tb=short", "-m", marks
    command = [*ALIASED, "-m", "pytest", *options, HERE / "engine_cases.py"]

    done = subprocess.run(command, cwd=ROOT, env=environment(**QUIET), capture_output=True)

    assert done.returncode == 0, done.stdout.decode()
