"""Journals on disk: those of released formats, newer ones, and damaged ones."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from support import stored_flows
from support.tasks import arguments, exactly, statuses

from towpath import DAG, Engine, JournalError, Task
from towpath.journal.schema import MIGRATIONS
from towpath.langgraph.store.sqlite import SqliteStore
from towpath.testing import Clock

FIXTURES = Path(__file__).with_name("formats")


def formats_from(first):
    """Every committed fixture, and a journal that today's code writes in the same way."""
    kept = sorted(int(file.stem) for file in FIXTURES.glob("*.db"))
    assert kept[: len(MIGRATIONS) - 1] == [*range(1, len(MIGRATIONS))]
    return [*kept[first - 1 :], "fresh"]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    fresh = tmp_path_factory.mktemp("formats") / "fresh.db"
    command = [sys.executable, "-m", "support.stored_flows", fresh]
    subprocess.run(command, cwd=FIXTURES.parents[1], check=True, capture_output=True)
    return lambda version: fresh if version == "fresh" else FIXTURES / f"{version}.db"


def alter(db, statement):
    with closing(sqlite3.connect(db)) as connection, connection:
        connection.execute(statement)


@pytest.mark.parametrize("version", formats_from(1))
def test_every_format_opens_whole_and_its_runs_carry_on(version, db, stored):
    shutil.copy(stored(version), db)
    with Engine(db, flows=stored_flows.flows()) as engine:
        assert exactly(engine.get("values").result["values"]) == exactly(stored_flows.values())
        assert engine.get("values").result["table"].rows() == [(1, "a")]

        failed = engine.get("failed")
        assert (failed.error.task, failed.error.type) == ("inner/fetch[1]", "ConnectionError")
        assert statuses(failed)["inner/fetch[0]"] == "completed"
        assert failed.retry().resume().result["inner"]["fetch"] == [(0,), (1,)]

        stopped = engine.get("stopped")
        assert stopped.state == {"log": ["plan"] * 2, "scores": {"plan": 1}}
        assert stopped.resume().result["log"] == ["plan", "plan", "a", "b"]
        assert [task.attempts for task in stopped.tasks] == [1, 1, 1, 2]

        assert engine.get("fork").resume().result["log"] == ["plan", "forked", "a", "b"]
        assert engine.get("waiting").answer("B").resume().result["log"] == ["A", "B"]
    assert SqliteStore(db).get(("users", "ada"), "likes").value == {"tea": (1,)}


@pytest.mark.parametrize("version", formats_from(3))
def test_logs_and_who_started_a_run_open_too(version, db, stored):
    shutil.copy(stored(version), db)
    with Engine(db) as engine:
        run = engine.get("logged")
        assert ([line.message for line in run.logs], next(run.events()).by) == (["kept"], "ada")


@pytest.mark.parametrize("version", formats_from(2))
def test_effects_cancels_and_migrations_open_too(version, db, stored):
    shutil.copy(stored(version), db)
    log = []
    with Engine(db, flows=[stored_flows.saga(log)]) as engine:
        run = engine.get("saga")
        assert (run.cancellation.by, list(statuses(run))) == ("ada", ["reserve", "ship", "pay"])
        assert run.resume().status == "needs_attention"
        assert run.resolve("stored charge", done=True, result="r1").resume().status == "cancelled"
        assert log == ["release", "refund r1"]
        assert engine.run(stored_flows.saga(log)).effects[0].idempotency_key == "A:stock~2"


@pytest.mark.parametrize("version", formats_from(1))
def test_a_worker_takes_up_the_runs_timers_and_schedules_of_every_format(version, db, stored):
    shutil.copy(stored(version), db)
    flows = [*stored_flows.flows(), stored_flows.napping()]
    with Engine(db, flows=flows, clock=Clock("2026-01-02")) as engine:
        engine.work(until_idle=True)
        assert {engine.get(id).status for id in ("fork", "stopped")} == {"succeeded"}
        napping = [run.status for run in engine.runs(flow="napping")]
        assert (napping, engine.verify()) == (["waiting", "succeeded"] * (version != 1), [])


def test_a_newer_format_is_refused_and_left_alone(db):
    Engine(db).close()
    alter(db, "UPDATE towpath_schema SET version = 99")
    before = db.read_bytes()
    with pytest.raises(JournalError, match=r"format 99.*Upgrade"):
        Engine(db)
    assert db.read_bytes() == before


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE towpath_entries SET at = at + 1 WHERE seq = 3",
        "UPDATE towpath_entries SET events = x'00' WHERE seq = 3",
        "UPDATE towpath_entries SET payload = x'91c40101' WHERE seq = 3",
        "DELETE FROM towpath_entries WHERE seq = 1",
        "DELETE FROM towpath_entries WHERE seq = 3",
        "DELETE FROM towpath_entries WHERE seq = 5",
    ],
)
def test_damage_is_found_and_not_read_as_a_result(db, damage):
    with Engine(db) as engine:
        run = engine.run(DAG([Task("a", arguments), Task("b", arguments, depends_on="a")]))
        alter(db, damage)
        with pytest.raises(JournalError, match="damaged at event"):
            _ = run.result


def test_a_file_that_is_no_database_is_refused_and_left_alone(db):
    db.write_text("day,revenue\n" * 100)
    with pytest.raises(JournalError, match="not a database"):
        Engine(db)
    assert db.read_text() == "day,revenue\n" * 100


def test_the_password_in_an_address_is_not_repeated():
    with pytest.raises(JournalError) as raised:
        Engine("mysql://user:secret@localhost/db")
    assert "secret" not in str(raised.value)
