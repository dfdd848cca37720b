"""What a subgraph that keeps its state over calls remembers, on one branch of its thread."""

from collections.abc import Iterator

from towpath.journal.base import ROOT
from towpath.journal.reader import ThreadReader
from towpath.journal.steps import History


def memory_at(reader: ThreadReader, scope: str, point: int | None) -> tuple[History, bool]:
    """Its history as the step after that root checkpoint begins, and whether that is all of it."""
    if point is None:
        return History(reader, scope), True
    earlier, oldest, kept = _steps_leading_to(reader, point), point, {0}
    for place, step in enumerate(History(reader, scope)):
        held_by = step.checkpoint.within[0][1] if step.checkpoint.within else 0
        while oldest > held_by > 0:
            kept.add(oldest := next(earlier, 0))
        if held_by in kept and (history := History.back_from(reader, scope, step.seq)):
            return history, place == 0
    return History(reader, scope, 0), False


def _steps_leading_to(reader: ThreadReader, point: int) -> Iterator[int]:
    """Newest first. A step that a branch has done afresh, or has left out, is not among them."""
    wanted, left_out = point, {point}
    for step in History(reader, ROOT, point):
        checkpoint = step.checkpoint
        if step.seq > wanted:
            continue
        if step.seq not in left_out:
            yield step.seq
        wanted = step.seq - 1 if checkpoint.parent is None else checkpoint.parent
        if checkpoint.origin:
            left_out.add(checkpoint.origin[0][1])
        elif checkpoint.parent and checkpoint.source != "fork":
            left_out.add(checkpoint.parent)
