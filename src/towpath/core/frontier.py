"""What a state graph is still waiting to run: half-filled joins, and deferred nodes."""

from __future__ import annotations

from collections.abc import Iterator, Set
from typing import TYPE_CHECKING, NamedTuple

from towpath.core.events import Checkpoint

if TYPE_CHECKING:
    from towpath.core.step_plan import StepPlan


class JoinEdge(NamedTuple):
    target: str
    sources: tuple[str, ...]


class Frontier:
    def __init__(self, plan: StepPlan) -> None:
        self._plan = plan
        self._arrived: dict[JoinEdge, set[str]] = {}
        self.deferred: set[str] = set()

    def restore(self, checkpoint: Checkpoint) -> None:
        arrived = {(target, tuple(sources)): some for target, sources, some in checkpoint.joins}
        self._arrived = {join: set(arrived[join]) for join in self._plan.joins if join in arrived}
        self.deferred = set(checkpoint.deferred)

    def after(self, ran: Set[str], chosen: set[str], has_sends: bool) -> list[str]:
        """The nodes of the next step, given those that ran and those that they chose."""
        plan = self._plan
        names = chosen.union(*(plan.nodes[name].edges for name in ran))
        for join in {join for name in ran for join in plan.joins_from.get(name, ())}:
            arrived = self._arrived.setdefault(join, set())
            arrived.update(ran & set(join.sources))
            if len(arrived) == len(join.sources):
                names.add(join.target)
                del self._arrived[join]
        self.deferred |= names & plan.deferred
        names -= plan.deferred
        if not names and not has_sends:
            names, self.deferred = self.deferred, set()
        return sorted(names)

    def joins(self) -> list[tuple[str, list[str], list[str]]]:
        return [(it.target, list(it.sources), sorted(some)) for it, some in self._arrived.items()]

    def starved(self) -> Iterator[tuple[str, list[str]]]:
        """The target of each half-filled join, and the sources that have not arrived."""
        for join, arrived in self._arrived.items():
            yield join.target, [source for source in join.sources if source not in arrived]
