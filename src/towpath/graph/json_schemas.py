"""A state's schema as pydantic and JSON Schema describe it. Imported on use."""

import dataclasses
import typing
from typing import Any

import pydantic
import typing_extensions

from towpath.graph.schema import fields_of, is_model


def json_schema_of(source: Any, name: str) -> dict[str, Any]:
    if typing_extensions.is_typeddict(source) or dataclasses.is_dataclass(source):
        return pydantic.TypeAdapter(_readable(source)).json_schema()
    schema: dict[str, Any] = model_of(source, name).model_json_schema()
    return schema


def model_of(source: Any, name: str) -> Any:
    if is_model(source):
        return source
    root_model: Any = pydantic.RootModel
    return pydantic.create_model(name, __base__=root_model[_readable(source)])


def _readable(source: Any) -> Any:
    """Before Python 3.12, pydantic reads a TypedDict only if it is typing_extensions'."""
    if not typing.is_typeddict(source):
        return source
    typed_dict: Any = typing_extensions.TypedDict
    copy = typed_dict(source.__name__, fields_of(source), total=source.__total__)
    copy.__doc__ = source.__doc__
    return copy
