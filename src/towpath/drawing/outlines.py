"""Making a flow's picture from its outline, which is plain data and needs none of its code."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from towpath.core.plan import Shape
from towpath.core.superstep.commands import END, START
from towpath.drawing.graph import Graph
from towpath.drawing.parts import Edge, Level, Node


@dataclass
class Outline:
    """The shape of a flow and of those nested in it, with the marks that only its code knows."""

    shape: Shape
    nested: dict[str, "Outline"] = field(default_factory=dict)
    before: Collection[str] = ()  # These nodes have a breakpoint before them.
    after: Collection[str] = ()
    metadata: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    runnables: Mapping[str, Any] = field(default_factory=dict)
    guesses: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The targets that have been read from the code of each node's routers."""


def graph_of(outline: Outline, statuses: Mapping[str, str] | None = None) -> Graph:
    """Return the picture of an outline. `statuses` gives those of a run's tasks, by their paths."""
    return Graph(*(_level(outline, statuses or {}, "", guesses) for guesses in (False, True)))


def _level(outline: Outline, statuses: Mapping[str, str], path: str, guesses: bool) -> Level:
    """Return one flow's picture. With `guesses` it has the edges read from routers' source code."""
    names, links = outline.shape.picture(outline.guesses if guesses else {})
    edges = [Edge(*link) for link in links]
    if path:  # Inside its node, a flow needs no start or end that only leads one way.
        for terminal in (START, END):
            touching = [edge for edge in edges if terminal in (edge.source, edge.target)]
            if len(touching) == 1 and len(edges) > 1 and not _shares_its_node(touching[0], edges):
                names.remove(terminal)
                edges.remove(touching[0])
            elif len(touching) == 1 and len(names) == 2:
                names, edges = [name for name in names if name != terminal], []
    data = {it: statuses.get(path + it, outline.runnables.get(it)) for it in names}
    nodes = {it: Node(it, it, data[it], _metadata(outline, it)) for it in names}
    nested = outline.nested.items()
    inner = {name: _level(it, statuses, f"{path}{name}/", guesses) for name, it in nested}
    return Level(nodes, edges, {name: level for name, level in inner.items() if level.nodes})


def _shares_its_node(edge: Edge, edges: list[Edge]) -> bool:
    """Return whether another edge meets the node that this one joins to START or END.

    Without this edge, a reader could then not tell where the flow begins or ends.
    """
    if edge.source == START:
        return sum(other.target == edge.target for other in edges) > 1
    return sum(other.source == edge.source for other in edges) > 1


def _metadata(outline: Outline, name: str) -> dict[str, Any] | None:
    """Return a node's metadata, with LangGraph's keys for a deferred node and for breakpoints."""
    metadata = dict(outline.metadata.get(name, {}))
    if name in outline.shape.deferred:
        metadata["defer"] = True
    breakpoints = {"before": outline.before, "after": outline.after}
    if stops := [when for when, names in breakpoints.items() if name in names]:
        metadata["__interrupt"] = ",".join(stops)
    return metadata or None
