"""A picture as Mermaid text. For plain names it is the text that LangGraph writes."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from towpath.common.text import printable
from towpath.core.superstep.commands import END, START
from towpath.drawing.parts import Edge, Node, ends
from towpath.drawing.svg import STATUS_COLOURS

_CLASSES = {
    "default": "fill:#f2f0ff,line-height:1.2",
    "first": "fill-opacity:0",
    "last": "fill:#bfb6fc",
}
_KEYWORDS = {"end", "graph", "flowchart", "subgraph", "style", "class", "classDef", "click"}
_KEYWORDS |= {"call", "href", "linkStyle", "interpolate", "default", "direction"}
_KEYWORDS |= {"_self", "_blank", "_parent", "_top"}
_PLAIN_ID = re.compile(r"[A-Za-z0-9_]+(-[A-Za-z0-9_]+)*")
_PLAIN_TEXT = re.compile(r"\w+([ -]\w+)*")
# A dot inside a word is safe, unless Markdown would take the word for a link.
_UNSAFE = re.compile(r"[^\w ,.]|(?<=direction) |(?<!\w)\.|\.(?!\w)|(?<=[wW]{3})\.")


class Styles(NamedTuple):
    """The options of `draw_mermaid` that say how the picture looks."""

    curve: str
    colours: Any  # This is LangChain's `NodeStyles`, or None.
    front_matter: Mapping[str, Any]


def to_mermaid(
    nodes: Mapping[str, Node], edges: Sequence[Edge], styles: Styles | None, wrap: int
) -> str:
    """Return a flowchart, in which the label of an edge has at most `wrap` words a line."""
    lines = (
        [] if styles is None else ["---", _front_matter(styles.curve, styles.front_matter), "---"]
    )
    lines.append("graph TD;")
    groups: defaultdict[str, list[str]] = defaultdict(list)
    inside: dict[str, dict[str, None]] = {}
    for node in nodes.values():
        group = _group_of(node)
        if styles is not None or group or _id(node.id) != node.name:
            groups[group].append(_node(node, styles is not None))
        while group:
            outer = group.rpartition(":")[0]
            inside.setdefault(outer, {})[group], group = None, outer
    for edge in edges:
        paths = (_group_of(nodes[id]).split(":") for id in ends(edge))
        shared = ":".join(_common_start(*paths))
        groups[shared].append(f"{_id(edge.source)} {_arrow(edge, wrap)} {_id(edge.target)};")
    lines += (f"\t{line}" for line in _group("", groups, inside))
    if styles is not None:
        classes = {name: getattr(styles.colours, name, style) for name, style in _CLASSES.items()}
        for status in dict.fromkeys(node.status for node in nodes.values() if node.status):
            classes[status] = "fill:{},stroke:{}".format(*STATUS_COLOURS[status])
        lines += (f"\tclassDef {name} {style}" for name, style in classes.items())
    return "\n".join(lines) + "\n"


def _group(
    name: str, groups: Mapping[str, list[str]], inside: Mapping[str, Mapping[str, None]]
) -> Iterator[str]:
    """Yield the lines of a nested flow, and those of each flow inside it as a subgraph."""
    yield from groups[name]
    for inner in inside.get(name, ()):
        title = inner.rpartition(":")[2]
        yield (
            f"subgraph {title}"
            if _id(inner) == title
            else f'subgraph {_id(inner)}["{_text(title)}"]'
        )
        yield from _group(inner, groups, inside)
        yield "end"


def _group_of(node: Node) -> str:
    """Return the path of the nested flow that the node is in, which is empty at the top."""
    return node.id.removesuffix(node.name).removesuffix(":")


def _common_start(left: list[str], right: list[str]) -> Iterator[str]:
    for one, other in zip(left, right, strict=False):
        if one != other:
            return
        yield one


def _node(node: Node, is_styled: bool) -> str:
    if node.name in (START, END):
        label = f"<p>{node.name}</p>"
        if node.id == node.name and is_styled:
            return f"{node.id}([{label}]):::{'first' if node.id == START else 'last'}"
        return f"{_id(node.id)}({label})"
    label = _text(node.name)
    if node.metadata:
        shown = {k: ", ".join(it) if k == "__tools" else it for k, it in node.metadata.items()}
        notes = "\n".join(f"{_text(key)} = {_text(it)}" for key, it in shown.items())
        label += f"<hr/><small><em>{notes}</em></small>"
    is_plain = "#" not in label and node.name not in _KEYWORDS and node.name.isascii()
    status = f":::{node.status}" if node.status and is_styled else ""
    return f"{_id(node.id)}({label if is_plain else f'{chr(34)}{label}{chr(34)}'}){status}"


def _arrow(edge: Edge, wrap: int) -> str:
    if edge.data is None:
        return "-.->" if edge.conditional else "-->"
    words = edge.data.split()
    lines = (_text(" ".join(words[at : at + wrap])) for at in range(0, len(words), wrap))
    label = f"&nbsp;{'&nbsp<br>&nbsp'.join(lines)}&nbsp;"
    if "#" in label or not _PLAIN_TEXT.fullmatch(edge.data):
        label = f'"{label}"'
    return f"-. {label} .->" if edge.conditional else f"-- {label} -->"


def _id(name: str) -> str:
    """Return the name as an id that Mermaid takes for neither syntax nor a keyword."""
    if name in _KEYWORDS:
        return f"\\{ord(name[0]):x}{name[1:]}"
    if _PLAIN_ID.fullmatch(name) and name.split("-")[0] not in _KEYWORDS:
        return name
    escaped = re.sub("[^A-Za-z0-9_]", lambda match: f"\\{ord(match[0]):x}", name)
    return f"_{escaped}" if re.split(r"\W", name)[0] in _KEYWORDS else escaped


def _text(text: object) -> str:
    """Escape text for a label. Mermaid reads `#35;` as the character of that number."""
    return _UNSAFE.sub(lambda match: f"#{ord(match[0])};", printable(text))


def _front_matter(curve: str, given: Mapping[str, Any]) -> str:
    import yaml

    config = dict(given.get("config", {}))
    config["flowchart"] = {**config.get("flowchart", {}), "curve": curve}
    return yaml.safe_dump({**given, "config": config}).rstrip()
