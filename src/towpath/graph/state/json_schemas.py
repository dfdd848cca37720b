"""A state's schema as pydantic and JSON Schema describe it. This module is imported on use."""

import dataclasses
import typing
from collections.abc import Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, NotRequired, Required, Union, get_args, get_origin

from towpath.graph.state.messages import MessagesState, has_langchain
from towpath.graph.state.schema import fields_of, is_model
from towpath.system.extras import needing

with needing("pydantic", "A graph's schema"):
    import pydantic
    import typing_extensions


def own_json_schema(source: Any) -> dict[str, Any]:
    """Return the JSON Schema of the type itself, under its own name."""
    return pydantic.TypeAdapter(_readable(source)).json_schema()


def json_schema_of(source: Any, name: str) -> dict[str, Any]:
    """Return the JSON Schema as LangGraph gives it, with `name` for a model that must be made."""
    if typing_extensions.is_typeddict(source):
        return own_json_schema(source)
    schema: dict[str, Any] = model_of(source, name).model_json_schema()
    return schema


def model_of(source: Any, name: str) -> Any:
    """Return the type if it is a pydantic model, or else a model of this name that matches it."""
    if is_model(source):
        return source
    if dataclasses.is_dataclass(source):
        hints = fields_of(source) or {}
        fields: Any = {
            it.name: (hints[it.name], _default(it, hints[it.name]))
            for it in dataclasses.fields(source)
        }
        return pydantic.create_model(name, __config__={"arbitrary_types_allowed": True}, **fields)
    root_model: Any = pydantic.RootModel
    return pydantic.create_model(name, __base__=root_model[_readable(source)])


def config_model(context: Any, name: str, settings: Sequence[str]) -> Any:
    """Return a model of a config that has this context, and these of LangChain's settings."""
    fields: Any = {} if context is None else {"configurable": (_readable(context), None)}
    if settings:
        from langchain_core.runnables import RunnableConfig

        hints = typing.get_type_hints(RunnableConfig)
        fields = {key: (hint, None) for key, hint in hints.items() if key in settings} | fields
    return pydantic.create_model(name, __config__={"arbitrary_types_allowed": True}, **fields)


def _default(field: dataclasses.Field[Any], hint: Any) -> Any:
    """Return the field's default, or `...` if it is required. One that may be None is not."""
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    if field.default is not dataclasses.MISSING and field.default is not ...:
        return field.default
    kind = get_args(hint)[0] if get_origin(hint) is Annotated else hint
    return None if get_origin(kind) in (Union, UnionType) and NoneType in get_args(kind) else ...


def _readable(source: Any) -> Any:
    """Return a type that pydantic can read. Before Python 3.12 it refuses `typing.TypedDict`."""
    if not typing.is_typeddict(source):
        return source
    fields = {key: _with_messages(hint) for key, hint in (fields_of(source) or {}).items()}
    for key in fields.keys() & source.__optional_keys__:  # A base class may have another `total`.
        if not _is_qualified(fields[key]):
            fields[key] = NotRequired[fields[key]]
    typed_dict: Any = typing_extensions.TypedDict
    copy = typed_dict(source.__name__, fields)
    copy.__doc__ = source.__doc__
    return copy


def _is_qualified(hint: Any) -> bool:
    """Return whether the hint itself says `Required` or `NotRequired`, at any depth."""
    origin = get_origin(hint)
    if origin in (Annotated, typing_extensions.ReadOnly):
        return _is_qualified(get_args(hint)[0])
    return origin in (Required, NotRequired)


def _with_messages(hint: Any) -> Any:
    """Put LangChain's classes into the hint of `MessagesState`, which cannot import them."""
    if hint != MessagesState.__annotations__["messages"] or not has_langchain():
        return hint
    from langchain_core.messages import AnyMessage

    return list[AnyMessage]
