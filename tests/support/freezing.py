"""An owner that stands still in the middle of a commit, with its thread's row locked."""

from towpath.engine.engine import client_of


def check_a_frozen_commit_gives_way(frozen, other, gate, background):
    journal = client_of(frozen).journal
    lease = journal.leases.acquire("t", "ada", 0, None)
    background(journal._database.write, lambda it: (journal.leases._is_held(it, lease), gate()))
    gate.wait()
    assert client_of(other).journal.leases.acquire("t", "bob", 60, None).token == lease.token + 1
    gate.open()
