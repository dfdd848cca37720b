"""A picture as SVG, with no script, style sheet or link in it."""

from collections.abc import Iterator
from html import escape
from itertools import accumulate, pairwise
from typing import NamedTuple

from towpath.common.text import printable
from towpath.core.superstep.commands import END, START
from towpath.drawing.layout import arrange
from towpath.drawing.parts import Edge, Level, Node, caption, cells, subtitle

STATUS_COLOURS = {
    "pending": ("#f8fafc", "#94a3b8"),
    "running": ("#dbeafe", "#2563eb"),
    "waiting": ("#fef3c7", "#d97706"),
    "failed": ("#fee2e2", "#dc2626"),
    "completed": ("#dcfce7", "#16a34a"),
    "skipped": ("#f1f5f9", "#cbd5e1"),
    "aborted": ("#fff7f7", "#fca5a5"),
    "cancelled": ("#e2e8f0", "#64748b"),
}
"""The colours of the fill and the outline of a node, for each status of its task."""
FONTS = "Arial, 'Liberation Sans', 'DejaVu Sans', 'Noto Sans', 'Noto Sans CJK SC', sans-serif"

_PLAIN, _TERMINAL = ("#eef2ff", "#6366f1"), ("#f1f5f9", "#64748b")
_INK, _LINE = "#0f172a", "#64748b"
_NAME_SIZE, _SMALL_SIZE = 14, 11
_GAP, _LAYER_GAP, _FRAME, _TITLE, _LOOP, _TIP = 26, 16, 14, 30, 26, 7

Point = tuple[float, float]


class _Figure(NamedTuple):
    """A piece of SVG of a known size, whose top left corner is at the origin."""

    width: float
    height: float
    markup: str


def to_svg(level: Level, background: str = "white", padding: int = 10) -> str:
    figure = _flow(level, "")
    width, height = (f"{size + 2 * padding + 2:.0f}" for size in (figure.width, figure.height))
    fill = "none" if background == "transparent" else escape(background)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="{FONTS}" role="img">\n'
        f'<rect width="{width}" height="{height}" fill="{fill}"/>\n'
        f"{_moved(figure.markup, padding + 1, padding + 1)}\n</svg>\n"
    )


def _flow(level: Level, prefix: str) -> _Figure:
    """Lay out and draw one flow. `prefix` is the path of the node that it is inside."""
    figures = [_node(node, level.inner.get(id), prefix) for id, node in level.nodes.items()]
    loops = {edge.source: edge for edge in level.edges if edge.source == edge.target}
    widths = {
        id: figure.width + (2 * (_LOOP + _label_width(loops[id])) if id in loops else 0)
        for id, figure in zip(level.nodes, figures, strict=True)
    }
    layout = arrange(widths, [(edge, _label_width(edge)) for edge in level.edges], _GAP)
    layout.widths[: len(figures)] = [figure.width for figure in figures]
    heights = [
        max((figures[it].height if it < len(figures) else 14 for it in layer), default=0)
        for layer in layout.layers
    ]
    gaps = [_LAYER_GAP] * len(heights)
    layer_of = {vertex: at for at, layer in enumerate(layout.layers) for vertex in layer}
    for _, path, _ in layout.paths:  # A line that goes far to the side needs room to turn.
        for upper, lower in pairwise(path):
            sideways = abs(layout.centres[upper] - layout.centres[lower])
            gaps[layer_of[upper]] = max(gaps[layer_of[upper]], min(int(sideways / 5), 70))
    tops = [0, *accumulate(map(sum, zip(heights, gaps, strict=True)))]
    middles = {vertex: tops[at] + heights[at] / 2 for vertex, at in layer_of.items()}
    ports, parts = layout.ports(18), []
    for number, (edge, path, points_up) in enumerate(layout.paths):
        xs = [ports[number, 0], *(layout.centres[it] for it in path[1:-1]), ports[number, -1]]
        # The line goes straight down through each layer, from where it enters to where it leaves.
        enters = [tops[layer_of[it]] for it in path]
        leaves = [tops[layer_of[it]] + heights[layer_of[it]] for it in path]
        enters[0] = middles[path[0]] + figures[path[0]].height / 2
        leaves[-1] = middles[path[-1]] - figures[path[-1]].height / 2
        points = [(x, y) for x, *ys in zip(xs, enters, leaves, strict=True) for y in ys]
        parts.append(_edge(edge, points[::-1] if points_up else points, -1 if points_up else 1))
        parts.append(_label(edge, xs[1], middles[path[1]]))
    for vertex, (id, figure) in enumerate(zip(level.nodes, figures, strict=True)):
        x, y = layout.centres[vertex], middles[vertex]
        parts.append(_moved(figure.markup, x - figure.width / 2, y - figure.height / 2))
        if id in loops:
            parts.append(_loop(loops[id], x + figure.width / 2, y))
    return _Figure(
        layout.width, tops[-1] - (gaps[-1] if gaps else 0), "\n".join(filter(None, parts))
    )


def _node(node: Node, inner: Level | None, prefix: str) -> _Figure:
    """Draw a node's box, with its name and either its subtitle or the flow inside it."""
    is_terminal = node.name in (START, END)
    fill, outline = STATUS_COLOURS.get(node.status) or (_TERMINAL if is_terminal else _PLAIN)
    name, note = caption(node.name), subtitle(node)
    width = max(_width(name, _NAME_SIZE), _width(note, _SMALL_SIZE), 30) + 28
    height: float = 50 if note else 34
    if inner is None:
        texts = [_text(name, width / 2, 22, _NAME_SIZE, _INK)]
        texts += [_text(note, width / 2, 39, _SMALL_SIZE, _LINE)] if note else []
    else:
        body, title = _flow(inner, f"{prefix}{node.id}/"), f"{name} ({note})" if note else name
        width = max(body.width, _width(title, _NAME_SIZE)) + 2 * _FRAME
        height = body.height + _TITLE + _FRAME
        texts = [_text(title, width / 2, 20, _NAME_SIZE, _INK)]
        texts.append(_moved(body.markup, (width - body.width) / 2, _TITLE))
    shade = "" if inner is None else ' fill-opacity="0.35"'
    status = f' data-status="{node.status}"' if node.status else ""
    box = (
        f'<rect width="{width:.1f}" height="{height:.1f}" rx="{17 if is_terminal else 7}" '
        f'fill="{fill}"{shade} stroke="{outline}" stroke-width="1.3"/>'
    )
    path = escape(printable(prefix + node.id))
    markup = f'<g data-node="{path}"{status}><title>{path}</title>{box}{"".join(texts)}</g>'
    return _Figure(width, height, markup)


def _edge(edge: Edge, points: list[Point], direction: int) -> str:
    """Draw an arrow through the points. `direction` is 1 if it points down, and -1 if up."""
    x, y = points[-1]
    end = y - direction * _TIP
    points = [(px, min(py, end) if direction > 0 else max(py, end)) for px, py in points]
    start_x, start_y = points[0]
    moves = f"M{start_x:.1f} {start_y:.1f}{''.join(_curves(points))}"
    return _line(edge, moves) + _tip(f"M{x:.1f} {y:.1f}l-4 {-direction * 8}h8z")


def _curves(points: list[Point]) -> Iterator[str]:
    for (x1, y1), (x2, y2) in pairwise(points):
        middle = (y1 + y2) / 2
        if abs(x1 - x2) > 0.05:
            yield f"C{x1:.1f} {middle:.1f} {x2:.1f} {middle:.1f} {x2:.1f} {y2:.1f}"
        elif y1 != y2:
            yield f"V{y2:.1f}"


def _loop(edge: Edge, x: float, y: float) -> str:
    """Draw an edge from a node to itself, at this point on the node's right side."""
    line = _line(edge, f"M{x:.1f} {y - 8:.1f}c{_LOOP + 4} -6 {_LOOP + 4} 20 {_TIP} 16")
    tip = _tip(f"M{x:.1f} {y + 8:.1f}l8 -4v8z")
    return line + tip + _label(edge, x + _LOOP + _label_width(edge) / 2, y)


def _line(edge: Edge, moves: str) -> str:
    dashes = ' stroke-dasharray="5 4"' if edge.conditional else ""
    return f'<path d="{moves}" fill="none" stroke="{_LINE}" stroke-width="1.3"{dashes}/>'


def _tip(moves: str) -> str:
    return f'<path d="{moves}" fill="{_LINE}"/>'


def _label(edge: Edge, x: float, y: float) -> str:
    if edge.data is None:
        return ""
    width = _label_width(edge)
    corner = f'x="{x - width / 2:.1f}" y="{y - 8:.1f}"'
    plate = f'<rect {corner} width="{width:.1f}" height="16" rx="4" fill="#f1f5f9"/>'
    return plate + _text(caption(edge.data), x, y + 4, _SMALL_SIZE, _INK)


def _label_width(edge: Edge) -> float:
    return 0 if edge.data is None else _width(caption(edge.data), _SMALL_SIZE) + 10


def _text(text: str, x: float, y: float, size: int, colour: str) -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" text-anchor="middle"'
    return f'<text {place} font-size="{size}" fill="{colour}">{escape(text)}</text>'


def _width(text: str, size: int) -> float:
    """Estimate the text's width, on the wide side, since the viewer chooses the font."""
    ems = (
        1.0 if cells(it) > 1 or it in "MWmw@%" else 0.72 if it.isupper() else 0.58 for it in text
    )
    return size * sum(ems)


def _moved(markup: str, x: float, y: float) -> str:
    return f'<g transform="translate({x:.1f} {y:.1f})">{markup}</g>'
