"""The parameters of a LangChain tool that the graph fills in, and that the model never sees."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic

from langchain_core.tools import InjectedToolArg
from langchain_core.tools.base import _DirectlyInjectedToolArg
from pydantic_core import core_schema

from towpath.common.generics import ContextT, StateT
from towpath.compat.handlers import emit_tool_output


class InjectedState(InjectedToolArg):
    """`Annotated[dict, InjectedState]` is the state, and `InjectedState("key")` one of its keys."""

    def __init__(self, field: str | None = None) -> None:
        self.field = field


class InjectedStore(InjectedToolArg):
    """`Annotated[BaseStore, InjectedStore]` is the graph's store."""


@dataclass
class ToolRuntime(_DirectlyInjectedToolArg, Generic[ContextT, StateT]):
    """A parameter of this type gets all that there is to know about the call."""

    state: StateT
    context: ContextT
    config: Any
    stream_writer: Any
    tool_call_id: str | None
    store: Any
    tools: list[Any] = field(default_factory=list)
    execution_info: Any = None
    server_info: Any = None

    def emit_output_delta(self, delta: Any) -> None:
        """Send a part of the tool's output to the stream's `tools` mode, if anyone reads that."""
        emit_tool_output(self.config, self.tool_call_id, delta)

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> Any:
        # LangChain dumps a tool's arguments only to list them, which need not copy the state.
        unseen = core_schema.plain_serializer_function_ser_schema(lambda _: None)
        return core_schema.any_schema(serialization=unseen)

    if not TYPE_CHECKING:

        def __class_getitem__(cls, _arguments):
            """Return the class itself, since pydantic would make its own schema for an alias."""
            return cls
