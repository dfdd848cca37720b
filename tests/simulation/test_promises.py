from collections import Counter

import pytest

from simulation.trial import check_seed
from towpath.core.book import Book
from towpath.core.book_events import EffectFailed
from towpath.core.events import TaskCompleted
from towpath.execution.clerk import Clerk
from towpath.execution.effect_calls import EffectCall
from towpath.execution.recorder import Recorder

SEEDS = range(500)


def test_the_promises_hold():
    seen = Counter()
    for seed in SEEDS:
        try:
            seen += check_seed(seed)
        except Exception as error:
            error.add_note(f"Seed {seed}")
            raise
    happenings = ["crash", "lost acknowledgement", "task timeout", "resolved", "compensated"]
    assert all(seen[it] >= 10 for it in [*happenings, "succeeded", "failed", "cancelled"]), seen


def test_a_task_that_a_cancelled_flow_recorded_late_is_not_left_running():
    assert check_seed(62752)["cancelled"] == 1


def test_a_seed_decides_everything():
    assert [check_seed(seed) for seed in range(30)] == [check_seed(seed) for seed in range(30)]


def results_are_stored_late(monkeypatch):
    def commit(recorder, execution, due):
        machine = execution.machine
        if (
            not (machine.active and TaskCompleted in map(type, machine.events[:1]))
            or len(machine.events) > 2
        ):
            real(recorder, execution, due)

    real = Recorder.commit
    monkeypatch.setattr(Recorder, "commit", commit)


def a_crash_means_not_done(monkeypatch):
    def note_crash(clerk):
        for key in list(clerk.book.in_doubt):
            clerk.record(EffectFailed(key, None))

    monkeypatch.setattr(Clerk, "note_crash", note_crash)


def the_oldest_is_undone_first(monkeypatch):
    real = Book.loose_ends
    monkeypatch.setattr(Book, "loose_ends", lambda *args, **named: real(*args, **named)[::-1])


def reconcile_is_believed_during_a_call(monkeypatch):
    monkeypatch.setattr(EffectCall, "_has_company", lambda call: False)


@pytest.mark.parametrize(
    ("plant", "finding"),
    [
        (results_are_stored_late, "is stored as"),
        (a_crash_means_not_done, "was repeated|not what happened|not as it should be"),
        (the_oldest_is_undone_first, "undone before a newer one"),
        (reconcile_is_believed_during_a_call, "was repeated|not what happened|not as it should be"),
    ],
)
def test_a_planted_bug_is_caught(plant, finding, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=finding):
        for seed in range(2000):
            check_seed(seed)
