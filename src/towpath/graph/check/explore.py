"""A search through every course that a graph's run can take. It calls none of the nodes."""

from collections.abc import Collection, Iterator, Mapping
from itertools import islice, product
from typing import NamedTuple

from towpath.core.superstep.commands import END, START
from towpath.core.superstep.joins import JoinEdge
from towpath.graph.blueprint import Blueprint
from towpath.graph.check.choices import Choice

MOST_MOVES = 100_000
"""Many routers side by side make too many courses to follow, so the search stops here."""


class Position(NamedTuple):
    """Where a run stands between two steps."""

    due: frozenset[str]  # The nodes of the next step. With none, the run has ended.
    arrived: frozenset[tuple[JoinEdge, str]] = frozenset()  # The sources that joins have seen.
    deferred: frozenset[str] = frozenset()  # The nodes that wait until nothing else is due.


class Exploration:
    """The positions that a graph can reach, and in `moves` the ones that can follow each.

    The edges in `cut` are never taken. With `failure_routes`, any one node of a step may fail.
    """

    def __init__(
        self,
        blueprint: Blueprint,
        choices: Mapping[str, list[Choice]],
        cut: Collection[tuple[str, str]] = (),
        failure_routes: Mapping[str, Choice] | None = None,
    ) -> None:
        self._blueprint = blueprint
        self._choices = choices
        self._cut = cut
        self._failure_routes = failure_routes or {}
        self._deferred = {name for name, spec in blueprint.nodes.items() if spec.defer}
        self._joins: dict[str, list[JoinEdge]] = {}
        for join in blueprint.joins:
            for source in join.sources if join.target != END else ():
                self._joins.setdefault(source, []).append(join)
        self.moves: dict[Position, set[Position]] = {}
        self.is_complete = self._explore()

    def _explore(self) -> bool:
        """Fill in `moves`, and return whether the search has ended within its limit."""
        pending, budget = [Position(frozenset([START]))], MOST_MOVES + len(self._blueprint.nodes)
        while pending and budget > 0:
            position = pending.pop()
            if position not in self.moves:
                following = list(islice(self._after(position), budget))
                budget -= len(following) * (1 + len(position.due) // 8)
                self.moves[position] = set(following)
                pending += self.moves[position]
        return budget > 0

    def _after(self, position: Position) -> Iterator[Position]:
        """Yield each position that can follow this one."""
        if position.due:
            yield from self._stepped(position, position.due, frozenset())
        for name in position.due & self._failure_routes.keys():  # One failure in a step is enough.
            for alternative in self._failure_routes[name].alternatives:
                yield from self._stepped(
                    position, position.due - {name}, self._followed(name, alternative)
                )

    def _stepped(
        self, position: Position, completed: frozenset[str], failure_route: frozenset[str]
    ) -> Iterator[Position]:
        """Yield the next position for each combination of the completed nodes' choices."""
        certain, arrived = set(failure_route), set(position.arrived)
        options: list[list[frozenset[str]]] = []
        for name in completed:
            certain |= self._followed(name, self._blueprint.edges.get(name, ()))
            joins = self._joins.get(name, ())
            arrived |= {(it, name) for it in joins if (name, it.target) not in self._cut}
            for choice in self._choices.get(name, ()):
                alternatives = [
                    *choice.alternatives,
                    *([frozenset[str]()] if choice.is_open else []),
                ]
                options.append([self._followed(name, alternative) for alternative in alternatives])
        for join in {join for join, _ in arrived}:
            if (sources := {(join, source) for source in join.sources}) <= arrived:
                arrived -= sources
                certain.add(join.target)
        for taken in product(*options):
            names = certain.union(*taken)
            due, deferred = names - self._deferred, position.deferred | (names & self._deferred)
            yield Position(
                frozenset(due or deferred), frozenset(arrived), deferred if due else frozenset()
            )

    def _followed(self, source: str, targets: Collection[str]) -> frozenset[str]:
        """Return the targets without END, and without those whose edges are cut."""
        return frozenset(it for it in targets if it != END and (source, it) not in self._cut)
