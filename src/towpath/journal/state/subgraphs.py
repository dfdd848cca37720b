"""What a subgraph that keeps its state over calls remembers, on one branch of its thread."""

from collections.abc import Iterator

from towpath.core.events import HistoryPruned
from towpath.journal.log.reader import ThreadReader
from towpath.journal.protocols import ROOT
from towpath.journal.state.history import History


def persistent_history_at(
    reader: ThreadReader, scope: str, point: int | None
) -> tuple[History, bool]:
    """Its history as the step after that root checkpoint begins, and whether that is all of it."""
    if point is None:
        return History(reader, scope), True
    earlier, oldest, kept = _steps_leading_to(reader, point), point, {0}
    for place, step in enumerate(History(reader, scope)):
        held_by = step.checkpoint.within[0][1] if step.checkpoint.within else 0
        while oldest > held_by > 0:
            kept.add(oldest := next(earlier, 0))
        is_pruned = oldest == 0 and held_by <= _pruned_up_to(reader)
        if (held_by in kept or is_pruned) and (
            history := History.back_from(reader, scope, step.seq)
        ):
            return history, place == 0
    return History(reader, scope, 0), False


def survives_pruning(reader: ThreadReader, scope: str, point: int) -> bool:
    """After a pruning, the newest memory from before it counts. Whether that is the right one."""
    earlier = (
        it
        for it in History(reader, scope)
        if not it.checkpoint.within or it.checkpoint.within[0][1] < point
    )
    newest, right = next(earlier, None), persistent_history_at(reader, scope, point)[0].newest()
    return (newest and newest.seq) == (right and right.seq)


def _pruned_up_to(reader: ThreadReader) -> int:
    gaps = (it.seq for it in reader.backwards(ROOT) if type(it.event) is HistoryPruned)
    return next(gaps, 0)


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
