"""An agent of LangChain's under the commands, a worker, an `Engine` and Studio."""

import json
import signal
from collections import Counter
from pathlib import Path

import pytest
from fastapi.testclient import TestClient
from support.processes import TOWPATH, lines, started, towpath, wait_until

from towpath import Engine
from towpath.server import create_app

APP = Path(__file__).with_name("durable_agent.py")
TOKEN = "a-made-up-token-for-tests"
pytestmark = pytest.mark.slow


def test_it_is_approved_killed_and_finished_and_repeats_nothing_that_had_finished(tmp_path, db):
    settings = {"cwd": tmp_path, "TOWPATH_LANGGRAPH": "1", "TOWPATH_DB": str(db)}
    towpath("run", APP, "--set", "messages=Pay", "--id", "r", **settings)

    with Engine(db) as engine:  # This process has neither the alias nor the agent's code.
        [question] = engine.get("r").questions
        assert question.value["action_requests"][0]["args"] == {"cents": 5}
        engine.get("r").answer({"decisions": [{"type": "approve"}]})

        assert towpath("resume", "r", APP, KILL="1", **settings).returncode == -signal.SIGKILL
        with started(*TOWPATH, "worker", APP, **settings):
            wait_until(lambda: engine.get("r").status in ("succeeded", "failed"))

        assert engine.get("r").status == "succeeded"
        app = create_app(engine, token=TOKEN)
        with TestClient(app, headers={"Authorization": f"Bearer {TOKEN}"}) as studio:
            assert "HumanInTheLoopMiddleware.after_model" in studio.get("/runs/r").text

    assert Counter(lines(tmp_path / "log")) == {"model": 3, "look": 1, "pay": 2, "charge": 1}
    result = json.loads(towpath("show", "r", "--json", **settings).stdout)["result"]
    assert result["todos"] == [{"content": "pay", "status": "pending"}]
    assert result["structured_response"]["cents"] == 5
    for command in (["history", "r"], ["verify"]):
        assert towpath(*command, **settings).returncode == 0


def test_it_is_drawn_and_passes_the_checks(tmp_path):
    settings = {"cwd": tmp_path, "TOWPATH_LANGGRAPH": "1"}

    checked = towpath("check", APP, **settings)

    assert checked.returncode == 0, checked.stdout
    assert "TodoListMiddleware.after_model" in towpath("draw", APP, **settings).stdout
