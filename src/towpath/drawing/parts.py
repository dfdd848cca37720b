"""What pictures are made of."""

import unicodedata
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from towpath.common.text import printable

DRAWING = "fast-sugiyama resvg-py", "A picture", "draw"

_LONGEST_LABEL = 60


class Node(NamedTuple):
    id: str
    name: str
    data: Any = None  # In the picture of a run: its status.
    metadata: dict[str, Any] | None = None


class Edge(NamedTuple):
    source: str
    target: str
    data: str | None = None
    conditional: bool = False


@dataclass
class Level:
    """One flow, with the flows that are drawn open inside its nodes."""

    nodes: dict[str, Node]
    edges: list[Edge]
    inner: dict[str, "Level"] = field(default_factory=dict)

    def flattened(self, prefix: str = "") -> tuple[dict[str, Node], list[Edge]]:
        """Each nested flow takes the place of its node."""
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
            sources, targets = ({edge[side] for edge in edges} for side in (0, 1))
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
    """One line, of a length that leaves room for the rest of the picture."""
    line = printable(text)
    return line if len(line) <= _LONGEST_LABEL else line[: _LONGEST_LABEL - 1] + "…"


def remarks(node: Node) -> str:
    """What is written under a node's name."""
    metadata = node.metadata or {}
    stops = metadata.get("__interrupt")
    parts = [node.data, metadata.get("defer") and "deferred", stops and f"pauses {stops}"]
    return ", ".join(str(part).replace(",", " and ") for part in parts if part)


def cells(text: str) -> int:
    """Its width in a terminal."""
    widths = (2 if unicodedata.east_asian_width(it) in "WF" else 1 for it in text)
    return sum(widths) - sum(bool(unicodedata.combining(it)) for it in text)
