"""The fields of a form, from a JSON Schema or a flow's inputs. The script turns them into JSON."""

from dataclasses import dataclass, field
from typing import Any, Literal

from towpath.common.text import listing
from towpath.core.plan import Input
from towpath.flow import Flow, plan_of
from towpath.reports.values import excerpt, readable_json

Kind = Literal["text", "line", "integer", "number", "choice", "json", "loose"]
"""A loose field holds JSON or, if it is none, text."""

_DEEPEST = 3
_CONTROLS = {"date": "date", "date-time": "datetime-local", "time": "time", "email": "email"}
_WRITTEN_AS_TEXT = {"str", "path", "decimal", "date", "datetime", "time"}
_YES_OR_NO = [("true", "Yes"), ("false", "No")]
_OF_SCHEMA_TYPE: dict[str, Kind] = {"string": "text", "integer": "integer", "number": "number"}
_OF_PYTHON_TYPE: dict[str, Kind] = {
    "str": "line",
    "Path": "line",
    "int": "integer",
    "float": "number",
    "bool": "choice",
}


@dataclass
class Field:
    path: list[str]  # Where its value goes in the request's body.
    label: str
    kind: Kind
    is_required: bool = False
    help: str = ""
    choices: list[tuple[str, str]] = field(default_factory=list)  # As JSON, and as shown.
    value: str = ""
    is_edit: bool = False  # It is sent only if it has been changed.
    control: str = "text"
    low: Any = None
    high: Any = None


def input_fields(flow: Flow) -> list[Field]:
    plan = plan_of(flow)
    if plan.sole_key is not None:
        return [Field(["input"], "Input", "loose")]
    return [_input_field(name, spec) for name, spec in plan.inputs.items()]


def _input_field(name: str, spec: Input) -> Field:
    """Return a field that sends text as it was typed, wherever the server can convert that."""
    own = Field(["input", name], name, "loose", spec.needed_by is not None)
    own.help = f"By default: {spec.default[:200]}" if spec.default and not spec.needed_by else ""
    wanted, kinds = spec.type, spec.type.kinds
    choices = wanted.all_choices
    needs_none = own.is_required and wanted.allows(None)  # It cannot be left empty to say that.
    if spec.scalar_type is not None:
        own.kind, own.choices = _OF_PYTHON_TYPE[spec.scalar_type.__name__], _YES_OR_NO
    elif kinds == {"choice"} and all(type(it) in (str, int, bool) for it in choices):
        own.kind, own.choices = "choice", [(readable_json(it), str(it)) for it in choices]
        if needs_none:
            own.choices.append(("null", "None"))
    elif wanted.is_converted and wanted.is_container and not wanted.has_parser:
        own.kind, own.help = "json", wanted.name
    elif wanted.is_converted and kinds <= _WRITTEN_AS_TEXT and not needs_none:
        own.kind = "line"
        own.control = "date" if kinds == {"date"} and not wanted.has_parser else own.control
    return own


def answer_fields(schema: dict[str, Any] | None) -> list[Field]:
    """A schema is whatever its task gave, so one that makes no sense gets a field for JSON."""
    try:
        return _fields(schema or {}, schema or {}, ["value"], "", True)
    except (AttributeError, LookupError, TypeError, ValueError):
        return [Field(["value"], "Answer", "json", True)]


def _fields(
    schema: dict[str, Any], root: dict[str, Any], path: list[str], label: str, is_required: bool
) -> list[Field]:
    schema, may_be_null = _resolved(schema, root)
    kind, properties = schema.get("type"), schema.get("properties")
    if properties and is_required and not may_be_null and len(path) <= _DEEPEST:
        return [
            part
            for name, it in properties.items()
            for part in _fields(
                it, root, [*path, name], _label(label, name, it), name in schema.get("required", ())
            )
        ]
    own = Field(path, label or "Answer", "json" if kind else "loose", is_required)
    own.help = str(schema.get("description", ""))
    own.low, own.high = (excerpt(schema.get(it), 80)[0] for it in ("minimum", "maximum"))
    if "enum" in schema or kind == "boolean":
        named = [(readable_json(it), str(it)) for it in schema.get("enum", ())]
        own.kind, own.choices = (
            "choice",
            (named or _YES_OR_NO) + [("null", "None")] * (may_be_null and is_required),
        )
    elif kind == "string" and schema.get("format") in _CONTROLS:
        own.kind, own.control = "line", _CONTROLS[schema["format"]]
    elif properties:
        own.help = f"{own.help} An object with {listing(properties)}.".strip()
    elif kind in _OF_SCHEMA_TYPE:
        own.kind = "loose" if may_be_null and is_required else _OF_SCHEMA_TYPE[kind]
    if (default := schema.get("default")) is not None:
        own.value = str(default) if own.kind in ("text", "line") else readable_json(default)
    return [own]


def _resolved(schema: dict[str, Any], root: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """With its reference followed and its `| None` taken off, and whether it had that."""
    options = schema.get("anyOf", [])
    if isinstance(kinds := schema.get("type"), list):
        schema, options = schema | {"type": None}, [{"type": kind} for kind in kinds]
    others = [option for option in options if option.get("type") != "null"]
    if len(others) == 1:
        schema = schema | others[0]
    if "$ref" in schema:
        _, section, name = schema["$ref"].split("/", 2)
        schema = root[section][name] | schema
    return schema, len(others) < len(options)


def _label(outer: str, name: str, schema: dict[str, Any]) -> str:
    own = str(schema.get("title") or name)
    return f"{outer} › {own}" if outer else own
