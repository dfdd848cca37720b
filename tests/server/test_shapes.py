"""The keys of the JSON that programs read. Later releases may add to them, and take none away."""

import pytest
from support import served_flows as flows

KEYS = {
    "listed": "id thread flow status version wakes_at interrupted created_at updated_at",
    "run": "error cancellation effects input logs questions result tasks",
    "task": "name status attempts reason error step items history",
    "event": (
        "seq run kind at detail task attempt outcome started_at ended_at error state_version "
        "input_digest checkpoint changes question effect by"
    ),
    "schedule": (
        "name flow when tz catch_up overlap last_run problem paused paused_by resumed_by next "
        "no_worker unserved_versions"
    ),
    "flow": "name versions inputs can_start",
    "question": "id task value response_schema refusal deadline",
    "log": "number at task attempt level logger message",
    "attempt": "number started_at status ended_at error stand_in",
    "failure": "kind task type message traceback",
    "effect": (
        "key name task status idempotency_key args kwargs result error needs_attention detail"
    ),
}


@pytest.fixture
def replies(api, served):
    def get(path):
        return api.get(f"/api/{path}").json()

    served.run(flows.order, {"item": "rope"}, id="waits")
    served.run(flows.payment, id="stuck")
    served.run(flows.flaky, id="failed")
    served.schedule(flows.flaky, "1h")
    waits, stuck, failed = (get(f"runs/{id}") for id in ("waits", "stuck", "failed"))
    return {
        "listed": get("runs")["runs"][0],
        "run": waits,
        "task": waits["tasks"][0],
        "event": get("runs/waits/history")["events"][0],
        "schedule": get("schedules")[0],
        "flow": get("flows")[0],
        "question": waits["questions"][0],
        "log": waits["logs"][0],
        "attempt": stuck["tasks"][0]["history"][0],
        "failure": failed["error"],
        "effect": stuck["effects"][0],
    }


def test_no_key_has_gone(replies):
    missing = {kind: {*KEYS[kind].split()} - reply.keys() for kind, reply in replies.items()}
    assert missing == {kind: set() for kind in KEYS}
