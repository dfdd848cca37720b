"""The picture of a flow that `get_graph()` returns, with a method for each way to draw it."""

import os
from collections.abc import Mapping
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from towpath.core.superstep.commands import END, START
from towpath.drawing.ascii import to_ascii
from towpath.drawing.mermaid import Styles, to_mermaid
from towpath.drawing.parts import Edge, Level, Node
from towpath.drawing.png import to_png
from towpath.drawing.svg import to_svg

FilePath = str | os.PathLike[str] | None

_HINT = "For a picture, install Towpath's extra `draw`."


class Graph:
    """The picture of a flow.

    `nodes` and `edges` are as LangGraph lists them, and the ids in a nested flow begin with
    "name:". The SVG, PNG and ASCII drawings also show the edges that are guessed from routers'
    source code.
    """

    def __init__(self, declared: Level, with_guesses: Level) -> None:
        self._declared = declared
        self._level = with_guesses

    @property
    def nodes(self) -> dict[str, Node]:
        nodes, _ = self._flattened
        return nodes

    @property
    def edges(self) -> list[Edge]:
        _, edges = self._flattened
        return edges

    @cached_property
    def _flattened(self) -> tuple[dict[str, Node], list[Edge]]:
        """The nodes and edges, made on demand since nested flows can have very many edges."""
        return self._declared.flattened()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self._as_drawn() == other._as_drawn()

    def _as_drawn(self) -> tuple[dict[str, Node], list[Edge]]:
        """Return the nodes and edges without the code of the nodes, which no picture shows."""
        return {id: it._replace(data=it.status) for id, it in self.nodes.items()}, self.edges

    def __repr__(self) -> str:
        return f"Graph(nodes={self.nodes!r}, edges={self.edges!r})"

    def first_node(self) -> Node | None:
        return self.nodes.get(START)

    def last_node(self) -> Node | None:
        return self.nodes.get(END)

    def to_json(self, *, with_schemas: bool = False) -> dict[str, list[dict[str, Any]]]:
        nodes = (
            {"id": it.id, "type": "runnable", "data": {"name": it.name}, "metadata": it.metadata}
            for it in self.nodes.values()
        )
        edges = (edge._asdict() for edge in self.edges)
        return {
            name: [{key: value for key, value in each.items() if value} for each in parts]
            for name, parts in (("nodes", nodes), ("edges", edges))
        }

    def draw_mermaid(
        self,
        *,
        with_styles: bool = True,
        curve_style: Any = "linear",
        node_colors: Any = None,
        wrap_label_n_words: int = 9,
        frontmatter_config: Mapping[str, Any] | None = None,
    ) -> str:
        curve = getattr(curve_style, "value", curve_style)
        styles = Styles(curve, node_colors, frontmatter_config or {}) if with_styles else None
        return to_mermaid(self.nodes, self.edges, styles, wrap_label_n_words)

    def draw_svg(self) -> str:
        return to_svg(self._level)

    def draw_mermaid_png(
        self,
        *,
        output_file_path: FilePath = None,
        background_color: str = "white",
        padding: int = 10,
        curve_style: Any = None,
        node_colors: Any = None,
        wrap_label_n_words: Any = None,
        draw_method: Any = None,
        max_retries: Any = None,
        retry_delay: Any = None,
        frontmatter_config: Any = None,
        base_url: Any = None,
        proxies: Any = None,
    ) -> bytes:
        """Return the SVG picture as a PNG, which is made on this machine.

        The options after `padding` are for LangGraph's web service, and have no effect.
        """
        png = to_png(to_svg(self._level, background_color, padding), self.nodes)
        if output_file_path is not None:
            Path(output_file_path).write_bytes(png)
        return png

    def draw_png(
        self, output_file_path: FilePath = None, fontname: Any = None, labels: Any = None
    ) -> bytes | None:
        png = self.draw_mermaid_png(output_file_path=output_file_path)
        return png if output_file_path is None else None

    def draw_ascii(self) -> str:
        return to_ascii(self._level)

    def print_ascii(self) -> None:
        print(self.draw_ascii())

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        if find_spec("fast_sugiyama") is None:
            return {"text/markdown": f"```mermaid\n{self.draw_mermaid()}```\n\n{_HINT}"}
        return {"image/svg+xml": self.draw_svg()}
