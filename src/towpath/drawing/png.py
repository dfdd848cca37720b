"""Rendering an SVG picture as a PNG, with the fonts of this machine."""

import re
import unicodedata
import warnings
from collections.abc import Iterable
from html import escape

from towpath.core.errors import TowpathWarning
from towpath.drawing.parts import DRAWING
from towpath.drawing.svg import FONTS
from towpath.system.extras import needing

_MOST_PIXELS = 40_000_000
_UNASSIGNED = "\U0010ffff"


def to_png(svg: str, names: Iterable[str]) -> bytes:
    """Render at twice the size, for sharpness, unless that would be too many pixels."""
    width, height = map(int, re.findall(r'(?:width|height)="(\d+)"', svg)[:2])
    _warn_of_missing_glyphs(names)
    return _render(svg, min(2.0, (_MOST_PIXELS / (width * height)) ** 0.5))


def _warn_of_missing_glyphs(names: Iterable[str]) -> None:
    def picture_of(character: str) -> bytes:
        text = f'<text y="16" font-family="{FONTS}">{escape(character)}</text>'
        return _render(
            f'<svg xmlns="http://www.w3.org/2000/svg" width="20" height="20">{text}</svg>'
        )

    # The sign that comes last in Unicode is the likeliest to lack a font.
    sample = max(
        (it for name in names for it in name if unicodedata.category(it)[0] in "LS"), default="a"
    )
    if picture_of(sample) in (picture_of(_UNASSIGNED), picture_of(" ")):
        warnings.warn(
            f"No font on this machine has {sample!r}, so the PNG lacks some text. Install one (for "
            "Chinese, Noto Sans CJK), or use draw_svg(), which leaves fonts to the viewer.",
            TowpathWarning,
            stacklevel=4,
        )


def _render(svg: str, zoom: float = 1.0) -> bytes:
    with needing(*DRAWING):
        from resvg_py import svg_to_bytes
    return bytes(svg_to_bytes(svg_string=svg, zoom=zoom))
