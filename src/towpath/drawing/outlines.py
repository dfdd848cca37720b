"""From a flow's outline, which is plain data, to its picture."""

from collections.abc import Mapping
from typing import Any

from towpath.core.superstep.commands import END, START
from towpath.drawing.graph import Graph
from towpath.drawing.parts import Edge, Level, Node

Outline = Mapping[str, Any]


def graph_of(outline: Outline, statuses: Mapping[str, str] | None = None) -> Graph:
    """`statuses` are by task path. Only our own drawings show edges read from a router's code."""
    return Graph(*(_level(outline, statuses or {}, "", guesses) for guesses in (False, True)))


def _level(outline: Outline, statuses: Mapping[str, str], path: str, guesses: bool) -> Level:
    if "tasks" in outline:
        names, edges = list(outline["tasks"]), _dag_edges(outline)
    else:
        edges = _graph_edges(outline, guesses)
        has_end = any(edge.target == END for edge in edges)
        names = list(dict.fromkeys([START, *outline["edges"], *([END] if has_end else [])]))
    if path:  # Inside its node, a flow needs no start or end that only leads one way.
        for terminal, side in ((START, 0), (END, 1)):
            touching = [edge for edge in edges if edge[side] == terminal]
            if len(touching) == 1 and len(edges) > 1 and not _is_branch(touching[0], edges):
                names.remove(terminal)
                edges.remove(touching[0])
            elif len(touching) == 1 and len(names) == 2:
                names, edges = [name for name in names if name != terminal], []
    nodes = {it: Node(it, it, statuses.get(path + it), _metadata(outline, it)) for it in names}
    nested = outline.get("nested", {}).items()
    inner = {name: _level(it, statuses, f"{path}{name}/", guesses) for name, it in nested}
    return Level(nodes, edges, {name: level for name, level in inner.items() if level.nodes})


def _is_branch(edge: Edge, edges: list[Edge]) -> bool:
    """Without it, a reader could not tell where the flow begins or ends."""
    side, node = (1, edge.target) if edge.source == START else (0, edge.source)
    return sum(other[side] == node for other in edges) > 1


def _dag_edges(outline: Outline) -> list[Edge]:
    conditional = set(outline.get("conditional", ()))
    tasks = outline["tasks"].items()
    return [
        Edge(source, name, None, name in conditional) for name, needs in tasks for source in needs
    ]


def _graph_edges(outline: Outline, guesses: bool) -> list[Edge]:
    fixed = [(source, target) for source, targets in outline["edges"].items() for target in targets]
    fixed += [
        (source, target) for target, sources in outline.get("joins", ()) for source in sources
    ]
    if START not in outline["edges"]:  # An entrypoint.
        fixed += [(START, name) for name in outline["edges"]]
    edges = {pair: Edge(*pair) for pair in fixed}
    choices = list(outline.get("gotos", {}).items())
    choices += [(name, it or ()) for name, each in outline.get("routes", {}).items() for it in each]
    if guesses:
        guessed = outline.get("guesses", {}).items()
        choices += [(name, [(target, None) for target in targets]) for name, targets in guessed]
    for source, ends in choices:
        for target, label in ends:
            edge = edges.setdefault((source, target), Edge(source, target, label, True))
            if edge.conditional and label is not None and edge.data not in (None, label):
                edges[source, target] = edge._replace(data=f"{edge.data}, {label}")
    sources, targets = ({pair[side] for pair in edges} for side in (0, 1))
    errors = [
        Edge(name, target, f"on {', '.join(on for to, on in ends if to == target)}", True)
        for name, ends in outline.get("errors", {}).items()
        for target in dict(ends)
    ]
    targets.update(name for edge in errors for name in edge[:2])
    dead_ends = sorted((targets | {START}) - sources - {END})
    ordinary = [*(edges[pair] for pair in sorted(edges)), *(Edge(name, END) for name in dead_ends)]
    return [*ordinary, *errors]


def _metadata(outline: Outline, name: str) -> dict[str, Any] | None:
    metadata = dict(outline.get("metadata", {}).get(name, {}))
    if name in outline.get("deferred", ()):
        metadata["defer"] = True
    if stops := [when for when in ("before", "after") if name in outline.get(when, ())]:
        metadata["__interrupt"] = ",".join(stops)
    return metadata or None
