"""`invoke`, `Engine.run` and a worker agree on random graphs under random scripts of calls."""

import os
import random
import warnings

import pytest
from support.graphs import THREAD
from support.peers import Side
from support.random_graphs import build

from towpath import Command, Engine, GraphRecursionError, InMemorySaver, SqliteSaver

LIMIT = {"recursion_limit": 25}


class ByInvoke:
    def __init__(self, builder, db):
        self.graph = builder.compile(checkpointer=InMemorySaver())

    def call(self, input, checkpoint_id):
        """Return whether the run has come to rest without failing."""
        config = {"configurable": {"thread_id": "t", "checkpoint_id": checkpoint_id}}
        try:
            self.graph.invoke(input, config | LIMIT)
        except GraphRecursionError:
            return False
        return True


class ByRun:
    def __init__(self, builder, db):
        self.graph = builder.compile(checkpointer=SqliteSaver(db), name="random")
        self.engine = Engine(db)

    def call(self, input, checkpoint_id):
        options = {"thread": "t", "checkpoint_id": checkpoint_id, "config": LIMIT}
        run = self.carry_out(input, options)
        assert run.status in ("succeeded", "waiting") or run.error.type == "GraphRecursionError"
        return run.status != "failed"

    def carry_out(self, input, options):
        return self.engine.run(self.graph, input, **options)


class ByWorker(ByRun):
    def carry_out(self, input, options):
        [*before] = self.engine.runs(status="waiting")
        run = self.engine.submit(self.graph, input, **options, if_busy="enqueue")
        if before and before != [run]:  # `invoke` cancels the waiting run at once.
            before[0].cancel()
        self.engine.work(until_idle=True)
        return run


def observe(door, seed, db):
    chance = random.Random(seed)
    builder = build(Side("towpath.langgraph"), chance)
    door, names = door(builder, db), list(builder.nodes)
    input, checkpoint_id = {"log": ["in"]}, None
    for turn in range(5):
        if not door.call(input, checkpoint_id):
            yield "failed"
            return
        state, history = door.graph.get_state(THREAD), [*door.graph.get_state_history(THREAD)]
        questions = sorted(it.value for it in state.interrupts)
        yield [(it.values, it.next, it.metadata["source"]) for it in history], questions
        act, checkpoint_id, update = chance.random(), None, {"log": [f"u{turn}"]}
        older = chance.choice(history[1:])
        if act < 0.3:
            checkpoint_id = older.config["configurable"]["checkpoint_id"]
            answers = Command(resume={it.id: "again" for it in older.interrupts})
            input = chance.choice([None, update, Command(update=update)])
            input = answers if older.interrupts else input
        elif act < 0.45:
            input = Command(update=update, goto=chance.choice(names))
        elif state.interrupts:
            some = sorted(state.interrupts, key=lambda it: it.value)
            wanted = {it.value for it in some[: chance.randint(1, len(some))]}
            resume = {it.id: f"{it.value}!" for it in some if it.value in wanted}
            input = Command(resume=resume, update=update if act < 0.6 else None)
        else:
            input = update


SEEDS = range(int(os.environ.get("EXAMPLES", 60)))


@pytest.mark.parametrize(
    "seed", [*SEEDS[:8], *(pytest.param(it, marks=pytest.mark.thorough) for it in SEEDS[8:])]
)
def test_the_same_history_by_every_door(seed, tmp_path):
    with warnings.catch_warnings(action="ignore"):  # Random wiring may starve a join.
        expected = [*observe(ByInvoke, seed, None)]
        assert [*observe(ByRun, seed, tmp_path / "run.db")] == expected
        assert [*observe(ByWorker, seed, tmp_path / "worker.db")] == expected
