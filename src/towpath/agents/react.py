"""LangGraph's `create_react_agent`. The nodes that call its model are in `react_model.py`."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, NotRequired

import pydantic
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from typing_extensions import TypedDict

from towpath.agents.chat import value_in
from towpath.agents.react_model import CallModel, ModelSource, Respond
from towpath.agents.tool_node import ToolNode
from towpath.core.superstep.commands import END, START, Send
from towpath.graph.builder import StateGraph
from towpath.graph.compiled import Breakpoints, CompiledStateGraph
from towpath.graph.history.savers import Checkpointer
from towpath.graph.options import old_keyword
from towpath.graph.state.managed import RemainingSteps
from towpath.graph.state.messages import add_messages
from towpath.graph.state.schema import fields_of, is_model
from towpath.store.base import BaseStore

AGENT, TOOLS, RESPOND = "agent", "tools", "generate_structured_response"
BEFORE, AFTER = "pre_model_hook", "post_model_hook"


class AgentState(TypedDict):
    messages: Annotated[Sequence[BaseMessage], add_messages]
    remaining_steps: NotRequired[RemainingSteps]


class AgentStatePydantic(pydantic.BaseModel):
    messages: Annotated[Sequence[BaseMessage], add_messages]
    remaining_steps: RemainingSteps = 25


class AgentStateWithStructuredResponse(AgentState):
    structured_response: Any


def create_react_agent(
    model: Any,
    tools: Sequence[Any] | ToolNode,
    *,
    prompt: Any = None,
    response_format: Any = None,
    pre_model_hook: Any = None,
    post_model_hook: Any = None,
    state_schema: Any = None,
    context_schema: Any = None,
    checkpointer: Checkpointer = None,
    store: BaseStore | None = None,
    interrupt_before: Breakpoints = None,
    interrupt_after: Breakpoints = None,
    debug: bool = False,
    version: Literal["v1", "v2"] = "v2",
    name: str | None = None,
    **old: Any,
) -> CompiledStateGraph[Any, Any, Any, Any]:
    """A graph that calls a model and its tools in turn. In "v2" each tool call is a task."""
    context_schema = old_keyword(old, "config_schema", "context_schema", context_schema)
    if old:
        raise TypeError(f"create_react_agent() got unexpected keyword arguments: {old}")
    if version not in ("v1", "v2"):
        raise ValueError(f"Invalid version {version}. Supported versions are 'v1' and 'v2'.")
    schema = _checked_schema(state_schema, response_format is not None)
    built_in = [] if isinstance(tools, ToolNode) else [it for it in tools if isinstance(it, dict)]
    node = (
        tools
        if isinstance(tools, ToolNode)
        else ToolNode([it for it in tools if not isinstance(it, dict)])
    )
    direct = {it.name for it in node.tools_by_name.values() if it.return_direct}
    source = ModelSource(model, [*node.tools_by_name.values(), *built_in])
    builder = StateGraph[Any, Any, Any, Any](schema, context_schema)
    builder.add_node(
        AGENT,
        CallModel(source, prompt, name),
        input_schema=schema if pre_model_hook is None else _with_model_input(schema),
    )
    respond = None if response_format is None else Respond(source, response_format)
    others = {
        TOOLS: node if node.tools_by_name else None,
        BEFORE: pre_model_hook,
        AFTER: post_model_hook,
        RESPOND: respond,
    }
    for own_name, action in others.items():
        if action is not None:
            builder.add_node(own_name, action)
    _Wiring(builder, direct, version == "v2").connect()
    return builder.compile(
        checkpointer,
        store=store,
        interrupt_before=interrupt_before,
        interrupt_after=interrupt_after,
        debug=debug,
        name=name,
    )


class _Wiring:
    def __init__(
        self, builder: StateGraph[Any, Any, Any, Any], direct: set[str], sends_each_call: bool
    ) -> None:
        self._builder = builder
        self._direct = direct
        self._has_after = AFTER in builder.nodes
        self._sends_each_call = sends_each_call or self._has_after
        self._first = BEFORE if BEFORE in builder.nodes else AGENT
        self._last = RESPOND if RESPOND in builder.nodes else END

    def connect(self) -> None:
        builder, replied = self._builder, AFTER if self._has_after else AGENT
        builder.add_edge(START, self._first)
        for source, target in ((BEFORE, AGENT), (AGENT, AFTER)):
            if source in builder.nodes and target in builder.nodes:
                builder.add_edge(source, target)
        if TOOLS not in builder.nodes:
            builder.add_edge(replied, self._last)
            return
        builder.add_conditional_edges(
            replied, self.after_reply, [TOOLS, self._last, *[self._first] * self._has_after]
        )
        if self._direct:
            builder.add_conditional_edges(TOOLS, self.after_tools, [self._first, END])
        else:
            builder.add_edge(TOOLS, self._first)

    def after_reply(self, state: Any) -> Any:
        """A hook may have answered some of the reply's calls itself."""
        answers, calls = _last_turn(state)
        answered = {message.tool_call_id for message in answers}
        if open := [call for call in calls if call["id"] not in answered]:
            return [Send(TOOLS, [call]) for call in open] if self._sends_each_call else TOOLS
        return (
            self._first if isinstance(value_in(state, "messages")[-1], ToolMessage) else self._last
        )

    def after_tools(self, state: Any) -> str:
        answers, calls = _last_turn(state)
        names = {*(message.name for message in answers), *(call["name"] for call in calls)}
        return self._first if self._direct.isdisjoint(names) else END


def _last_turn(state: Any) -> tuple[list[ToolMessage], list[Any]]:
    """The tool messages since the last AI message, and that message's calls."""
    answers: list[ToolMessage] = []
    for message in reversed(value_in(state, "messages")):
        if isinstance(message, AIMessage):
            return answers, message.tool_calls
        if isinstance(message, ToolMessage):
            answers.append(message)
    return answers, []


def _checked_schema(schema: Any, is_structured: bool) -> Any:
    if schema is None:
        return AgentStateWithStructuredResponse if is_structured else AgentState
    needed = {"messages", "remaining_steps", *["structured_response"] * is_structured}
    if missing := needed.difference(fields_of(schema) or ()):
        raise ValueError(f"Missing required key(s) {missing} in state_schema")
    return schema


def _with_model_input(schema: Any) -> Any:
    if is_model(schema):
        return pydantic.create_model(
            "ModelInput", __base__=schema, llm_input_messages=(list[Any] | None, None)
        )
    typed_dict: Any = TypedDict
    return typed_dict("ModelInput", (fields_of(schema) or {}) | {"llm_input_messages": list[Any]})
