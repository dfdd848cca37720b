"""Effects that share a name. A call is undone by the effect that made it, or by a person."""

import sys

import pytest
from support.processes import lines, started

from towpath import DAG, Engine, Task, effect, interrupt

APP = """
import sys
from functools import partial
from towpath import DAG, Engine, Task, effect, interrupt

def note(what, region, *_):
    open("log", "a").write(f"{{what}} {{region}}\\n")

class Client:
    def __init__(self, region):
        self.region = region
    def charge(self):
        note("charge", self.region)
    def refund(self, result):
        note("refund", self.region)

def by_closure(region):
    @effect(compensate=lambda result: note("refund", region))
    def charge():
        note("charge", region)
    return charge

def by_partial(region):
    undo = partial(note, "refund", region)
    return effect(partial(note, "charge", region), name="charge", compensate=undo)

def by_client(region):
    client = Client(region)
    return effect(client.charge, compensate=client.refund)

gateways = {{region: {factory}(region) for region in sys.argv[2:]}}
tasks = [Task("pay", lambda: gateways["eu"]()), Task("ask", lambda: interrupt("?"), after="pay")]
engine = Engine("runs.db", flows=[DAG(tasks, name="order")])
engine.run("order", id="r") if sys.argv[1] == "run" else engine.get("r").cancel().resume()
"""


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("factory", "before", "after", "is_refunded"),
    [
        ("by_closure", "eu us", "us eu", True),
        ("by_partial", "eu us", "eu us", True),
        ("by_closure", "eu", "eu us", True),
        ("by_closure", "eu us", "eu", True),
        ("by_closure", "eu us", "us", False),
        ("by_client", "eu", "eu", True),
        ("by_client", "eu us", "eu us", False),
        ("by_client", "eu us", "us", False),
        ("by_client", "eu", "eu us", False),
    ],
)
def test_another_process_undoes_the_right_one_or_none(db, factory, before, after, is_refunded):
    (db.parent / "app.py").write_text(APP.format(factory=factory))
    for action, regions in (("run", before), ("cancel", after)):
        with started(sys.executable, "app.py", action, *regions.split(), cwd=db.parent) as program:
            assert program.wait() == 0, program.stderr.read()
    assert lines(db.parent / "log") == ["charge eu"] + ["refund eu"] * is_refunded
    with Engine(db) as engine:
        run = engine.get("r")
        assert run.status == ("cancelled" if is_refunded else "needs_attention")
        assert is_refunded or "Give each its own name=" in run.effects[0].error.message


@pytest.mark.parametrize("made", ["with the flow", "by the task"])
def test_the_same_process_knows_the_very_effect(engine, made):
    logs, gateways = {"eu": [], "us": []}, {}

    def gateway(region):
        log = logs[region]
        made = effect(lambda: log.append("charge"), compensate=lambda _: log.append("refund"))
        return gateways.setdefault(region, made)

    def pay(region):
        gateway(region)()
        interrupt("?")

    for region in logs if made == "with the flow" else ():
        gateway(region)
    flow = DAG([Task("pay", pay)])
    eu, _ = (engine.run(flow, {"region": region}) for region in logs)
    assert eu.cancel().resume().status == "cancelled"
    assert logs == {"eu": ["charge", "refund"], "us": ["charge"]}
