"""A DAG's `input_schema`, through the HTTP API."""

import datetime as dt
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Literal

import pytest

from towpath import DAG, Engine, Task


@dataclass
class Params:
    day: dt.date
    env: Literal["prod", "test"] = "test"
    price: Decimal = Decimal(0)
    codes: list[str] = field(default_factory=list)


FLOW = DAG(
    [Task("echo", lambda day, env, price, codes: (day, env, str(price), codes))],
    name="typed",
    input_schema=Params,
)
GIVEN = {"day": "2026-01-31", "env": "prod", "price": "1.10", "codes": ["02134"]}
CONVERTED = (dt.date(2026, 1, 31), "prod", "1.10", ["02134"])


@pytest.fixture
def served(db):
    with Engine(db, flows=[FLOW]) as engine:
        yield engine


def test_a_run_and_its_fork_are_converted_or_refused(api, served):
    wrong = {"day": "01/02/2026", "env": "prdo"}
    api.post("/api/runs", json={"flow": "typed", "id": "one", "input": GIVEN})
    for path, body in [("", {"flow": "typed", "input": wrong}), ("/one/fork", {"update": wrong})]:
        refusal = api.post(f"/api/runs{path}", json=body)
        assert refusal.status_code == 422
        assert "'day' is ambiguous" in refusal.text and "Did you mean 'prod'" in refusal.text
    api.post("/api/runs/one/fork", json={"id": "two", "update": {"day": "2026-02-01"}})
    served.work(until_idle=True)
    assert {run.id: run.result["echo"] for run in served.runs()} == {
        "one": CONVERTED,
        "two": (dt.date(2026, 2, 1), *CONVERTED[1:]),
    }
