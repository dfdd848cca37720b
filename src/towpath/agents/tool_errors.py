"""What a `ToolNode` tells a model of an error. The wording is what LangGraph's programs expect."""

import typing
from collections.abc import Sequence
from types import UnionType
from typing import Any

from langchain_core.tools import ToolException
from pydantic import ValidationError

from towpath.common.callables import parameters
from towpath.core.errors import InvalidFlowError
from towpath.graph.nodes.callables import function_in
from towpath.runtime.inputs.type_hints import type_hints, unknown_name_in


class ToolInvocationError(ToolException):
    """A tool was called with arguments that do not fit it."""

    def __init__(
        self,
        tool_name: str,
        source: ValidationError,
        tool_kwargs: dict[str, Any],
        filtered_errors: Sequence[Any] | None = None,
    ) -> None:
        shown = source.errors() if filtered_errors is None else filtered_errors
        problems = "\n".join(
            f"{'.'.join(map(str, it['loc']))}: {it['msg']}".removeprefix(": ") for it in shown
        )
        self.tool_name, self.source, self.tool_kwargs = tool_name, source, tool_kwargs
        self.filtered_errors = filtered_errors
        self.message = (
            f"Error invoking tool '{tool_name}' with kwargs {tool_kwargs} with error:\n "
            f"{problems}\n Please fix the error and try again."
        )
        super().__init__(self.message)


def only_bad_arguments(error: ToolInvocationError) -> str:
    """Handle only the errors of bad arguments. This is the default `handle_tool_errors`."""
    return error.message


def text_for(error: Exception, handling: Any) -> str | None:
    """Return what the model is told of the error, or None if `handling` does not cover it."""
    if isinstance(handling, type | tuple):
        handling = isinstance(error, handling)
    if callable(handling):
        return handling(error) if isinstance(error, _handled_by(handling)) else None
    if isinstance(handling, str):
        return handling or None
    return f"Error: {error!r}\n Please fix your mistakes." if handling else None


def _handled_by(handler: Any) -> Any:
    """Return the classes that the handler's first parameter is annotated with."""
    first = next(iter(parameters(handler) or ()), None)
    hint = Exception if first is None or first.annotation is first.empty else first.annotation
    if first is not None and not isinstance(hint, type):
        hint = type_hints(function_in(handler))[first.name]
    if name := unknown_name_in(hint):
        raise InvalidFlowError(
            f"handle_tool_errors takes the errors to handle from its annotation, and {name!r} is "
            "not defined. Import it at the top level, and not only for type checking."
        )
    return typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, UnionType) else hint
