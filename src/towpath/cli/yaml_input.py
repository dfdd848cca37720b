"""YAML as an input file, without the ways in which it loses or misreads what was typed."""

from collections.abc import Container
from typing import Any

import yaml

_TAG = "tag:yaml.org,2002:"
_BYTES_A_NODE = 64  # Roughly, in memory, once every alias is written out.


def read_yaml(data: bytes, text_keys: Container[str], most_bytes: int) -> Any:
    """The values of `text_keys` stay as typed, so that `NO` and `007` are not False and 7."""
    try:
        loader = yaml.SafeLoader(data)
        root = loader.get_single_node()
        if root is None or root.tag == f"{_TAG}null":
            return {}
        if _checked_size(root, {}) > most_bytes:
            raise ValueError(
                f"its aliases expand to more than {most_bytes:,} bytes. Use fewer, or raise "
                "Limits(value_bytes=...)"
            )
        if isinstance(root, yaml.MappingNode):
            loader.flatten_mapping(root)
            root.value = [_entry(key, value, text_keys) for key, value in root.value]
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = f" on line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ValueError(f"{error.context or 'it is not YAML'}, {error.problem}{line}") from None
    except yaml.reader.ReaderError as error:
        raise ValueError(f"{error.reason} at {error.position}. Save it as UTF-8") from None


def _entry(
    key: yaml.Node, value: yaml.Node, text_keys: Container[str]
) -> tuple[yaml.Node, yaml.Node]:
    """An input's name is always text, even if it is `on` or `no`."""
    if not isinstance(key, yaml.ScalarNode):
        return key, value
    is_plain = isinstance(value, yaml.ScalarNode) and value.tag != f"{_TAG}null"
    if key.value in text_keys and is_plain and value.tag.startswith(_TAG):
        value = yaml.ScalarNode(f"{_TAG}str", value.value)
    return yaml.ScalarNode(f"{_TAG}str", key.value), value


def _checked_size(node: yaml.Node, sizes: dict[yaml.Node, int]) -> int:
    """The size with every alias written out. It refuses a repeated key on the way."""
    if node not in sizes:
        if isinstance(node, yaml.ScalarNode):
            sizes[node] = _BYTES_A_NODE + len(node.value)
            return sizes[node]
        children = node.value
        if isinstance(node, yaml.MappingNode):
            _refuse_repeats(node)
            children = [child for pair in node.value for child in pair]
        sizes[node] = _BYTES_A_NODE + sum(_checked_size(child, sizes) for child in children)
    return sizes[node]


def _refuse_repeats(mapping: yaml.MappingNode) -> None:
    seen = set()
    for key, _ in mapping.value:
        if isinstance(key, yaml.ScalarNode) and key.tag != f"{_TAG}merge":
            if (key.tag, key.value) in seen:
                line = key.start_mark.line + 1
                raise ValueError(f"the key {key.value!r} stands again on line {line}. Keep one")
            seen.add((key.tag, key.value))
