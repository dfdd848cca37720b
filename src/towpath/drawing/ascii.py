"""A picture for a terminal. A conditional edge is dotted, and a nested flow's nodes say whose."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from towpath.drawing.layout import arrange
from towpath.drawing.parts import Edge, Level, caption, cells, ends, subtitle

_GAP = 3


class _Piece(NamedTuple):
    """The part of an edge between one layer and the next, from column `start` to column `end`."""

    start: int
    end: int
    edge: Edge
    tip_above: bool
    tip_below: bool

    @property
    def left(self) -> int:
        return min(self.start, self.end)

    @property
    def right(self) -> int:
        return max(self.start, self.end)


class _Canvas:
    """Rows of text that grow downwards. Each row maps a column to what is written there."""

    def __init__(self) -> None:
        self.rows: list[dict[int, str]] = []

    def add_rows(self, count: int) -> list[dict[int, str]]:
        self.rows += [{} for _ in range(count)]
        return self.rows[len(self.rows) - count :]

    def __str__(self) -> str:
        left = min((min(row) for row in self.rows if row), default=0)
        spans = ((row, range(left, max(row, default=left) + 1)) for row in self.rows)
        return "\n".join("".join(row.get(x, " ") for x in span).rstrip() for row, span in spans)


def to_ascii(level: Level) -> str:
    nodes, edges = level.flattened()
    loops = {edge.source for edge in edges if edge.source == edge.target}
    notes = {id: [subtitle(node), "repeats" * (id in loops)] for id, node in nodes.items()}
    texts = [
        caption(id) + (f" ({', '.join(filter(None, note))})" if any(note) else "")
        for id, note in notes.items()
    ]
    degrees = Counter(id for edge in edges for id in ends(edge))
    widths = {
        id: max(cells(it) + 4, 2 * degrees[id] + 2) for id, it in zip(nodes, texts, strict=True)
    }
    labels = [(edge, cells(caption(edge.data or ""))) for edge in edges]
    layout = arrange(widths, labels, _GAP)
    columns, ports = [int(x + 0.5) for x in layout.centres], layout.ports(2)
    pieces: dict[int, list[_Piece]] = {}  # The keys are their upper vertices.
    for number, (edge, path, points_up) in enumerate(layout.paths):
        xs = [int(ports[number, 0] + 0.5), *(columns[it] for it in path[1:-1])]
        for at, (start, end) in enumerate(pairwise([*xs, int(ports[number, -1] + 0.5)])):
            tips = (points_up and at == 0, not points_up and at == len(xs) - 1)
            pieces.setdefault(path[at], []).append(_Piece(start, end, edge, *tips))
    labelled = {path[1]: edge.data for edge, path, _ in layout.paths if edge.data}
    canvas = _Canvas()
    for layer in layout.layers:
        has_boxes = any(vertex < len(texts) for vertex in layer)
        rows = canvas.add_rows(3 if has_boxes else any(vertex in labelled for vertex in layer))
        for vertex in layer:
            if vertex < len(texts):
                _box(rows, columns[vertex], int(layout.widths[vertex]), texts[vertex])
                continue
            for row in rows:
                row[columns[vertex]] = _upright(pieces[vertex][0].edge)
            if vertex in labelled:
                _write(rows[0], columns[vertex], caption(labelled[vertex]))
        _join(canvas, [piece for vertex in layer for piece in pieces.get(vertex, ())])
    return str(canvas)


def _box(rows: Sequence[dict[int, str]], centre: int, width: int, text: str) -> None:
    room = width - 2 - cells(text)
    middle = f"|{' ' * (room // 2)}{text}{' ' * (room - room // 2)}|"
    border = f"+{'-' * (width - 2)}+"
    for row, line in zip(rows, (border, middle, border), strict=True):
        _write(row, centre, line)


def _write(row: dict[int, str], centre: int, text: str) -> None:
    left = centre - cells(text) // 2
    row.update(dict.fromkeys(range(left, left + cells(text)), ""))
    row[left] = text


def _join(canvas: _Canvas, pieces: list[_Piece]) -> None:
    """Draw the pieces below one layer. One that turns has a row to itself, as far as it goes."""
    if not pieces:
        return
    tracks: dict[_Piece, int] = {}
    turning = (piece for piece in pieces if piece.start != piece.end)
    # Of those that go one way, the one that starts furthest that way turns first: none then cross.
    for piece in sorted(turning, key=lambda it: -it.start if it.end > it.start else it.start):
        met = (
            at
            for it, at in tracks.items()
            if it.left - 1 <= piece.right and it.right + 1 >= piece.left
        )
        tracks[piece] = max(met, default=-1) + 1
    above = any(piece.tip_above for piece in pieces)
    below = any(piece.tip_below for piece in pieces)
    rows = canvas.add_rows(max(above + max(tracks.values(), default=-1) + 1 + below, 1))
    for piece, track in tracks.items():
        across = range(piece.left, piece.right)
        rows[above + track].update(dict.fromkeys(across, "." if piece.edge.conditional else "-"))
    for piece in pieces:
        turn = above + tracks.get(piece, len(rows))
        for at, row in enumerate(rows):
            if at == turn:
                row[piece.start] = row[piece.end] = "+"
            else:
                row[piece.start if at < turn else piece.end] = _upright(piece.edge)
        if piece.tip_above:
            rows[0][piece.start] = "^"
        if piece.tip_below:
            rows[-1][piece.end] = "v"


def _upright(edge: Edge) -> str:
    """Return the character for a vertical stretch of the edge."""
    return ":" if edge.conditional else "|"
