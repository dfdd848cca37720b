"""LangGraph's `ValidationNode`, which checks a model's tool calls and does not make them."""

from collections.abc import Callable, Sequence
from typing import Any

from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.tools import BaseTool, create_schema_from_function
from langchain_core.utils.pydantic import is_basemodel_subclass
from pydantic import BaseModel

from towpath.compat.deprecation import deprecated

FormatError = Callable[[BaseException, Any, Any], str]


class ValidationNode(Runnable[Any, Any]):
    """Replies to each tool call of the last message with its arguments as JSON, or with an error.

    `schemas` are pydantic models, tools or functions. `format_error` is given the error, the call
    and the model, and returns the text of the reply.
    """

    def __init__(
        self,
        schemas: Sequence[Any],
        *,
        format_error: FormatError | None = None,
        name: str = "validation",
        tags: list[str] | None = None,
    ) -> None:
        deprecated("ValidationNode is deprecated. A ToolNode checks the arguments of its calls.")
        self.name, self.tags = name, tags
        self.schemas_by_name = dict(map(_name_and_model, schemas))
        self._format_error = format_error or _ask_for_a_fix

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        messages = input if isinstance(input, list) else input.get("messages")
        if not messages:
            raise ValueError("No message found in input. Give it a list, or a state with messages.")
        if not isinstance(messages[-1], AIMessage):
            raise ValueError("Last message is not an AIMessage. Run this node after the model's.")
        replies = [self._reply_to(call) for call in messages[-1].tool_calls]
        return replies if isinstance(input, list) else {"messages": replies}

    def _reply_to(self, call: Any) -> ToolMessage:
        model, about = (
            self.schemas_by_name[call["name"]],
            {"name": call["name"], "tool_call_id": call["id"]},
        )
        try:
            if issubclass(model, BaseModel):
                return ToolMessage(model.model_validate(call["args"]).model_dump_json(), **about)
            return ToolMessage(model.validate(call["args"]).json(), **about)  # It is of pydantic 1.
        except ValueError as error:
            text = self._format_error(error, call, model)
            return ToolMessage(text, additional_kwargs={"is_error": True}, **about)


def _ask_for_a_fix(error: BaseException, call: Any, model: Any) -> str:
    return f"{error!r}\n\nRespond after fixing all validation errors."


def _name_and_model(schema: Any) -> tuple[str, Any]:
    """Return the name by which a model calls this schema, and the class that checks the call."""
    if isinstance(schema, BaseTool):
        if not _is_model(schema.args_schema):
            raise ValueError(
                "Validation node only works with tools that have a pydantic BaseModel args_schema. "
                f"Give the tool {schema.name!r} one."
            )
        return schema.name, schema.args_schema
    if _is_model(schema):
        return schema.__name__, schema
    if not callable(schema):
        raise ValueError(
            f"Unsupported input to ValidationNode. {schema!r:.60} is no model, tool or function."
        )
    return schema.__name__, create_schema_from_function("Validation", schema)


def _is_model(schema: Any) -> bool:
    return isinstance(schema, type) and is_basemodel_subclass(schema)
