"""The nodes and edges that a picture is made of, and the text that is written in them."""

import unicodedata
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from towpath.common.text import printable

DRAWING = "fast-sugiyama resvg-py", "A picture", "draw"
"""The arguments of `needing` for the packages that lay out and render a picture."""

_LONGEST_LABEL = 60


class Node(NamedTuple):
    """A box in a picture. Its fields have the names that LangGraph uses."""

    id: str
    name: str
    data: Any = None  # This is what a graph's node runs or, in the picture of a run, its status.
    metadata: dict[str, Any] | None = None

    @property
    def status(self) -> str:
        """The status of its task in the picture of a run, and otherwise empty."""
        return self.data if isinstance(self.data, str) else ""


class Edge(NamedTuple):
    """An arrow in a picture. Its fields have the names that LangGraph uses."""

    source: str
    target: str
    data: str | None = None  # This is its label.
    conditional: bool = False


def ends(edge: Edge) -> tuple[str, str]:
    """Return the edge's source and target."""
    return edge.source, edge.target


@dataclass
class Level:
    """The picture of one flow, with those of the flows that are drawn open inside its nodes."""

    nodes: dict[str, Node]
    edges: list[Edge]
    inner: dict[str, "Level"] = field(default_factory=dict)

    def flattened(self, prefix: str = "") -> tuple[dict[str, Node], list[Edge]]:
        """Return all nodes and edges, with each nested flow in the place of its node."""
        nodes = {
            prefix + id: node._replace(id=prefix + id)
            for id, node in self.nodes.items()
            if id not in self.inner
        }
        entries, exits = {id: [id] for id in self.nodes}, {id: [id] for id in self.nodes}
        inside: list[Edge] = []
        for name, level in self.inner.items():
            more, edges = level.flattened(f"{prefix}{name}:")
            nodes |= more
            inside += edges
            sources, targets = {it.source for it in edges}, {it.target for it in edges}
            own = [id.removeprefix(prefix) for id in more]
            entries[name] = [id for id in own if prefix + id not in targets] or own[:1]
            exits[name] = [id for id in own if prefix + id not in sources] or own[-1:]
        edges = [
            edge._replace(source=prefix + source, target=prefix + target)
            for edge in self.edges
            for source in exits[edge.source]
            for target in entries[edge.target]
        ]
        return nodes, edges + inside


def caption(text: object) -> str:
    """Return the text as one line, short enough to leave room for the rest of the picture."""
    line = printable(text)
    return line if len(line) <= _LONGEST_LABEL else line[: _LONGEST_LABEL - 1] + "…"


def subtitle(node: Node) -> str:
    """Return what is written under a node's name, such as its status or its breakpoints."""
    metadata = node.metadata or {}
    stops = metadata.get("__interrupt")
    parts = [node.status, metadata.get("defer") and "deferred", stops and f"pauses {stops}"]
    return ", ".join(str(part).replace(",", " and ") for part in parts if part)


def cells(text: str) -> int:
    """Return how many columns the text takes in a terminal."""
    widths = (2 if unicodedata.east_asian_width(it) in "WF" else 1 for it in text)
    return sum(widths) - sum(bool(unicodedata.combining(it)) for it in text)
