"""What is done all the time costs no more in a full journal. SQLite counts its own steps."""

import pytest

from towpath import DAG, Engine, Task, interrupt, sleep
from towpath.engine.engine import client_of


def task(story):
    return {"ends": dict, "sleeps": lambda: sleep("30d"), "asks": lambda: interrupt("?")}[story]()


flow = DAG([Task("a", task)], name="f")

ERRANDS = {
    "an idle worker": lambda engine: engine.work(until_idle=True),
    "a queued run": lambda it: (it.submit(flow, {"story": "ends"}), it.work(until_idle=True)),
    "an answer": lambda engine: engine.run(flow, {"story": "asks"}).answer(1).resume(),
    "the newest": lambda engine: engine.runs(flow="f", limit=3),
    "the failed": lambda engine: engine.runs(status="failed", limit=3),
}


def steps_of(errand, engine):
    steps, database = [], client_of(engine).journal._database
    connections = (database._reader.db, database._writer.db)
    for connection in connections:
        connection.set_progress_handler(lambda: steps.append(1), 1)
    errand(engine)
    for connection in connections:
        connection.set_progress_handler(None, 1)
    return len(steps)


@pytest.fixture(scope="module")
def journals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("costs")
    with Engine(folder / "few.db") as few, Engine(folder / "many.db") as many:
        for engine, turns in ((few, 2), (many, 150)):
            for story in ["ends", "sleeps", "asks"] * turns:
                engine.run(flow, {"story": story})
        yield few, many


def test_the_head_of_a_long_queue_is_found_without_sorting_it(db):
    def look(engine):
        assert len(client_of(engine).journal.runs.due([("f", "")], 0, 2)) == 2

    with Engine(db) as engine:
        costs = []
        for more in (2, 100):
            for _ in range(more):
                engine.submit(flow, {"story": "ends"})
            costs.append(steps_of(look, engine))
    assert costs[1] < costs[0] + 100


@pytest.mark.parametrize("name", ERRANDS)
@pytest.mark.thorough
def test_it_reads_no_runs_but_its_own(journals, name):
    few, many = (steps_of(ERRANDS[name], engine) for engine in journals)
    assert many < few + 900  # Going through the runs would take several steps for each.
