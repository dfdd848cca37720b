"""Placing a flow's nodes in layers, top to bottom, in any unit of width.

Every edge is cut into pieces that each join two neighbouring layers, and nodes take every other
layer, so each edge has a waypoint of its own to carry its label. fast-sugiyama orders each layer to
avoid crossings. It gives all vertices one width, so the spacing is done here.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from towpath.core.errors import LimitError
from towpath.core.superstep.commands import END
from towpath.drawing.parts import DRAWING, Edge, ends
from towpath.system.extras import needing

MOST_VERTICES = 20_000
_SWEEPS = 8


class EdgePath(NamedTuple):
    """The vertices that an edge passes, from the top down, whichever way it points."""

    edge: Edge
    vertices: list[int]
    points_up: bool


@dataclass
class Layout:
    """The place of each vertex. Vertices are numbers: first the nodes, and then the waypoints."""

    layers: list[list[int]]
    centres: list[float]
    widths: list[float]
    paths: list[EdgePath]
    width: float

    def ports(self, spacing: float) -> dict[tuple[int, int], float]:
        """Return where each path, by its number, meets its upper (0) and its lower (-1) node."""
        sides: dict[tuple[int, int], list[tuple[float, int]]] = {}
        for number, (_, path, _) in enumerate(self.paths):
            sides.setdefault((path[0], 0), []).append((self.centres[path[1]], number))
            sides.setdefault((path[-1], -1), []).append((self.centres[path[-2]], number))
        ports = {}
        for (vertex, end), users in sides.items():
            users.sort()
            centre, width = self.centres[vertex], self.widths[vertex]
            step = min(spacing, width / (len(users) + 1))
            # Each is as near as it can be to where its line comes from, so that lines run straight.
            reach = max(width / 2 - spacing - step * (len(users) - 1) / 2, 0) if users[1:] else 0
            wishes = [min(max(x, centre - reach), centre + reach) for x, _ in users]
            for (_, number), x in zip(users, _nearest(wishes, [step] * len(users)), strict=True):
                ports[number, end] = x
        return ports


def arrange(
    node_widths: Mapping[str, float], label_widths: Sequence[tuple[Edge, float]], gap: float
) -> Layout:
    """Lay out nodes and labels of these widths. An edge from a node to itself is left out."""
    edges = [(edge, width) for edge, width in label_widths if edge.source != edge.target]
    upward = back_edges(node_widths, [ends(edge) for edge, _ in edges])
    pairs = [
        (edge.target, edge.source) if ends(edge) in upward else ends(edge) for edge, _ in edges
    ]
    ranks = _ranks(node_widths, pairs)
    if len(ranks) + sum(ranks[lower] - ranks[upper] for upper, lower in pairs) > MOST_VERTICES:
        raise LimitError(
            f"The picture would have more than {MOST_VERTICES:,} nodes and bends. Use "
            "draw_mermaid(), or draw a part of the flow."
        )
    numbers = {name: number for number, name in enumerate(node_widths)}
    widths, layer_of, paths = [*node_widths.values()], [ranks[name] for name in node_widths], []
    for (edge, width), (upper, lower) in zip(edges, pairs, strict=True):
        between = range(ranks[upper] + 1, ranks[lower])
        path = [numbers[upper], *range(len(widths), len(widths) + len(between)), numbers[lower]]
        widths += [width, *[0] * (len(between) - 1)]
        layer_of += between
        paths.append(EdgePath(edge, path, ends(edge) in upward))
    links = [link for _, path, _ in paths for link in pairwise(path)]
    layers: list[list[int]] = [[] for _ in range(max(layer_of, default=-1) + 1)]
    for vertex in _left_to_right(len(widths), links):
        layers[layer_of[vertex]].append(vertex)
    centres = _spread(layers, widths, links, gap)
    left = min((x - width / 2 for x, width in zip(centres, widths, strict=True)), default=0)
    centres = [x - left for x in centres]
    right = max((x + width / 2 for x, width in zip(centres, widths, strict=True)), default=0)
    return Layout(layers, centres, widths, paths, right)


def back_edges(names: Iterable[str], pairs: Iterable[tuple[str, str]]) -> set[tuple[str, str]]:
    """Return the edges that close a cycle, in a depth-first walk from the first name."""
    targets: dict[str, list[str]] = {name: [] for name in names}
    for source, target in pairs:
        targets[source].append(target)
    found, is_open = set(), dict[str, bool]()
    for root in targets:
        stack = [] if root in is_open else [(root, iter(targets[root]))]
        while stack:
            name, rest = stack[-1]
            is_open[name] = True
            following = next(rest, None)
            if following is None:
                is_open[name] = False
                stack.pop()
            elif following not in is_open:
                stack.append((following, iter(targets[following])))
            elif is_open[following]:
                found.add((name, following))
    return found


def _ranks(names: Iterable[str], pairs: Sequence[tuple[str, str]]) -> dict[str, int]:
    """Return each node's layer, which is even, given the edges as they point downwards."""
    above: dict[str, list[str]] = {name: [] for name in names}
    below: dict[str, list[str]] = {name: [] for name in names}
    for upper, lower in pairs:
        above[lower].append(upper)
        below[upper].append(lower)
    ranks: dict[str, int] = {}
    for name in TopologicalSorter(above).static_order():
        ranks[name] = max((ranks[upper] + 2 for upper in above[name]), default=0)
    for name in reversed(ranks):  # A source stands just above the first node that needs it.
        if not above[name] and below[name]:
            ranks[name] = min(ranks[lower] for lower in below[name]) - 2
    if END in ranks and any(rank >= ranks[END] for name, rank in ranks.items() if name != END):
        ranks[END] = max(ranks.values()) + 2
    return ranks


def _left_to_right(count: int, links: Sequence[tuple[int, int]]) -> list[int]:
    """Return the vertices in an order in which few links cross."""
    with needing(*DRAWING):
        from fast_sugiyama import from_edges
    places: dict[int, tuple[int, float]] = {}
    # The links are already ranked, and trying each pair of neighbours both ways is quadratic.
    options = {"ranking_type": "up", "transpose": count < 1_000, "check_layout": False}
    parts = from_edges(links, **options) if links else ()
    for part, (positions, *_) in enumerate(parts):
        places |= {vertex: (part, x) for vertex, (x, _) in positions}
    return sorted(range(count), key=lambda vertex: places.get(vertex, (count, vertex)))


def _spread(
    layers: list[list[int]], widths: list[float], links: Sequence[tuple[int, int]], gap: float
) -> list[float]:
    """Return each vertex's centre, as near to its neighbours as its layer's order allows."""
    centres = [0.0] * len(widths)
    above: list[list[int]] = [[] for _ in widths]
    below: list[list[int]] = [[] for _ in widths]
    for upper, lower in links:
        above[lower].append(upper)
        below[upper].append(lower)
    for sweep in range(_SWEEPS + 1):
        order, others = (layers, above) if sweep % 2 == 0 else (layers[::-1], below)
        for layer in order:
            wanted = [median(centres[it] for it in others[v] or [v]) for v in layer]
            placed = _nearest(wanted, [widths[vertex] + gap for vertex in layer])
            for vertex, centre in zip(layer, placed, strict=True):
                centres[vertex] = centre
    return centres


class _Pool(NamedTuple):
    """Neighbours that move together, with the sum of the shifts that they wish for."""

    total: float
    size: int

    @property
    def shift(self) -> float:
        return self.total / self.size


def _nearest(wanted: list[float], room: list[float]) -> list[float]:
    """Return the centres nearest to the wanted ones at which nothing overlaps.

    Neighbours that would overlap are pooled, and the pool stands at the mean of their wishes.
    """
    offsets, used = [], 0.0
    for width in room:
        offsets.append(used + width / 2)
        used += width
    pools: list[_Pool] = []
    for wish, offset in zip(wanted, offsets, strict=True):
        pool = _Pool(wish - offset, 1)
        while pools and pools[-1].shift > pool.shift:
            before = pools.pop()
            pool = _Pool(pool.total + before.total, pool.size + before.size)
        pools.append(pool)
    shifts = [pool.shift for pool in pools for _ in range(pool.size)]
    return [shift + offset for shift, offset in zip(shifts, offsets, strict=True)]
