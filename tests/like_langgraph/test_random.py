"""Random graphs, each driven by a random script of calls."""

import os
import random

import pytest
from support.peers import compare
from support.random_graphs import build

THREAD = {"configurable": {"thread_id": "t"}}


def _in_any_order(update):
    return repr(sorted(map(repr, update["__interrupt__"])) if "__interrupt__" in update else update)


def settled(chunks):
    """Tasks of one step end in any order, so only the last state is certain to be last."""
    values = [data for mode, data in chunks if mode == "values" and "__interrupt__" not in data]
    return sorted(map(_in_any_order, (data for mode, data in chunks if mode == "updates"))), values


def described(snapshot):
    tasks = [
        task._replace(interrupts=sorted(it.value for it in task.interrupts))
        for task in snapshot.tasks
    ]
    return snapshot._replace(tasks=tasks, interrupts=len(snapshot.interrupts))


def program(seed):
    def observe(lg):
        chance = random.Random(seed)
        builder = build(lg, chance)
        names = list(builder.nodes)
        stops = {when: chance.sample(names, chance.random() < 0.25) for when in ("before", "after")}
        graph = lg.saved(builder, interrupt_before=stops["before"], interrupt_after=stops["after"])
        input, config = {"log": ["in"]}, THREAD
        for turn in range(6):
            limited = config | {"recursion_limit": 25}
            chunks = lg.stream(graph, input, limited, stream_mode=["values", "updates"])
            if not isinstance(chunks[-1], tuple):
                yield chunks[-1]
                return
            state, history = lg.state(graph, THREAD), lg.history(graph, THREAD)
            yield settled(chunks), described(state), [(described(it), at) for it, at in history]
            input, config, act = None, THREAD, chance.random()
            if state.interrupts:
                input = lg.Command(resume={it.id: f"{it.value}!" for it in state.interrupts})
            elif act < 0.5:
                older = chance.choice(history)[0].config if act < 0.25 else THREAD
                # Beside joins and deferred nodes, LangGraph's guess at who ran last is erratic.
                waits = builder.waiting_edges or any(it.defer for it in builder.nodes.values())
                node = chance.choice(names if waits else [None, *names])
                yield lg.update(graph, {"log": [f"u{turn}"]}, node, config=older)
            elif act < 0.7:
                config = chance.choice(history)[0].config
            elif not state.next and not builder.waiting_edges:
                input = {"log": ["again"]}

    return observe


SEEDS = range(int(os.environ.get("EXAMPLES", 150)))


@pytest.mark.parametrize(
    "seed", [*SEEDS[:10], *(pytest.param(it, marks=pytest.mark.thorough) for it in SEEDS[10:])]
)
def test_results_chunks_and_history(seed):
    compare(program(seed), is_async=seed % 2 == 1)
