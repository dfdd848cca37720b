"""A deep agent, a supervisor and a swarm are submitted, run by workers, answered and read."""

import json
import signal
import subprocess

import pytest
from support.aliased import ALIASED, QUIET
from support.processes import environment, lines, towpath

from towpath import Engine

pytestmark = pytest.mark.slow

TEAMS = {"deep": "tools", "supervisor": "buyer", "swarm": "buyer"}  # With the node that pauses.
SUBMIT = """
import json
from libraries import teams
from towpath import Engine

ask, results = {"messages": [("user", "Buy tea.")]}, {}
with Engine("alone.db") as alone, Engine(".towpath/runs.db") as engine:
    for name in ("deep", "supervisor", "swarm"):
        run = alone.run(getattr(teams, name), ask).answer("yes").resume()
        results[name] = [it.text for it in run.result["messages"]]
        engine.submit(getattr(teams, name), ask, id=name)
print(json.dumps(results))
teams.CALLS.rename("alone.txt")
"""


def _work(folder, **env):
    command = "worker", "libraries.teams", "--until-idle", "--max-runs", "1"
    return towpath(*command, cwd=folder, TOWPATH_LANGGRAPH="1", **QUIET, **env)


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    """The folder, what each team says with no worker, and what `show` said while it waited."""
    folder = tmp_path_factory.mktemp("teams")
    (folder / "submit.py").write_text(SUBMIT)
    alone = subprocess.check_output([*ALIASED, "submit.py"], cwd=folder, env=environment(**QUIET))
    assert _work(folder, DIE_AT="5").returncode == -signal.SIGKILL
    assert (worker := _work(folder)).returncode == 0, worker.stderr
    shown = {name: towpath("show", name, cwd=folder).stdout for name in TEAMS}
    with Engine(folder / ".towpath/runs.db") as engine:
        for name in TEAMS:
            engine.get(name).answer("yes")
    assert (worker := _work(folder)).returncode == 0, worker.stderr
    assert "Warning" not in worker.stderr
    return folder, json.loads(alone), shown


@pytest.mark.parametrize("name", TEAMS)
def test_workers_reach_the_result_of_an_unbroken_run(done, name):
    folder, alone, _ = done
    with Engine(folder / ".towpath/runs.db") as engine:
        run = engine.get(name)
        assert run.status == "succeeded"
        assert [it.text for it in run.result["messages"]] == alone[name]


def test_only_the_call_that_was_killed_is_made_again(done):
    alone = lines(done[0] / "alone.txt")
    assert sorted(lines(done[0] / "calls.txt")) == sorted([*alone, alone[4]])


@pytest.mark.parametrize("name", TEAMS)
def test_a_run_is_shown_and_drawn_without_the_alias(done, name):
    folder, _, shown = done
    assert "Pay?" in shown[name]
    assert f"{TEAMS[name]}" in shown[name]
    picture = towpath("draw", "--run", name, "--format", "mermaid", cwd=folder).stdout
    assert TEAMS[name] in picture
    assert ":::completed" in picture


def test_a_supervisor_is_drawn_with_its_agents_open(done):
    command = "draw", "libraries.teams:supervisor", "--format", "mermaid"
    picture = towpath(*command, cwd=done[0], TOWPATH_LANGGRAPH="1", **QUIET).stdout
    assert "subgraph buyer" in picture
    assert "subgraph supervisor" in picture
