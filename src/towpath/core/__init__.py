"""The pure core: plans, statuses, events and the machine that decides what a run does next.

It uses only the standard library, and has no I/O, clock or randomness. So any decision can be
replayed, and tested without a journal. Read `status.py`, `events.py` and `machine.py` first.
"""
