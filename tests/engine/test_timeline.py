"""Orders of events that only a race between threads gives, which are spelt out here."""

from towpath import RunStatus, TaskStatus
from towpath.core.events import RunEnded, RunStarted, StoredCheckpoint, TaskDropped, TaskStarted
from towpath.core.policies.limits import DEFAULT_LIMITS
from towpath.engine.read.timeline import Timeline
from towpath.journal.codec.encoding import Codec
from towpath.journal.log.entries import FIRST_LINK, Recorded, pack


def started(path, rule, shape):
    store = Codec(DEFAULT_LIMITS, portable=True).store
    return RunStarted(path, "flow", None, rule, store(shape, "it"), {}, store({}, "it"))


def step(number, source, names):
    return StoredCheckpoint(number, source, False, {}, names, (), (), None)


def test_a_task_that_a_cancelled_flow_recorded_late_is_not_left_running():
    events = [
        ("", started("", "steps", {})),
        ("", step(0, "loop", ["a"])),
        ("", TaskStarted("a", None, 1)),
        ("a:1", started("a", "dag", {"tasks": {"inner": []}})),
        ("", TaskDropped("a", None, TaskStatus.CANCELLED, "the run was cancelled", False)),
        ("", step(1, "cancel", [])),
        ("a:1", TaskStarted("inner", None, 1)),
        ("", RunEnded(RunStatus.CANCELLED, None, [])),
    ]
    timeline = Timeline("r", "r")
    for seq, (scope, event) in enumerate(events, 1):
        timeline.add(Recorded(seq, pack([event], seq, scope, 0.0, FIRST_LINK), event))
    assert {it.name: it.status for it in timeline.tasks()} == {
        "a": "cancelled",
        "a/inner": "cancelled",
    }
