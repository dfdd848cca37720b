"""LangChain's tools, for `Agent` and for `ToolNode`. It needs LangChain, so is imported on use."""

import typing
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import fields
from functools import cached_property, partial, wraps
from typing import Any

import pydantic
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, InjectedToolArg, ToolException
from langchain_core.tools import tool as as_langchain_tool
from langchain_core.tools.base import get_all_basemodel_annotations
from langchain_core.utils.function_calling import convert_to_openai_tool

from towpath.agents.chat import ToolCall
from towpath.agents.conversation import conversation_of
from towpath.agents.injected import InjectedState, InjectedStore, ToolRuntime
from towpath.agents.tool_calls import has_effect_in_doubt
from towpath.agents.tools import Tool, refusal_by
from towpath.common.callables import parameters, without_partials
from towpath.common.text import listing
from towpath.compat.config import runtime_in, task_config, task_runtime
from towpath.compat.foreign import langgraphs_own
from towpath.core.errors import InvalidFlowError
from towpath.core.inputs.refusals import on_one_line
from towpath.runtime.drivers.maybe_async import MaybeAsync, off_the_loop
from towpath.runtime.effects.declare import Effect
from towpath.runtime.inputs.type_hints import type_hints
from towpath.runtime.tasks.api import Runtime
from towpath.runtime.tasks.attempt import Attempt, current_attempt, running_attempt
from towpath.store.base import BaseStore


class LangChainTool(Tool):
    """A LangChain tool, or a function made into one, whose injected parameters are filled in.

    A parameter called `runtime` gets the `ToolRuntime` if it is hidden from the model or, with
    `fills_any_runtime`, whatever its annotation.
    """

    def __init__(self, given: Any, fills_any_runtime: bool = False) -> None:
        self.tool: BaseTool = (
            given if isinstance(given, BaseTool) else as_langchain_tool(_as_function(given))
        )
        self.name = self.tool.name
        function = (
            getattr(self.tool, "func", None)
            or getattr(self.tool, "coroutine", None)
            or self.tool._run
        )
        hints = _hints(function) | get_all_basemodel_annotations(self.tool.get_input_schema())
        self.injected = {name: mark for name, hint in hints.items() for mark in _marks(hint)}
        self.filled = {name for name, it in self.injected.items() if _is_filled(it)}
        if "runtime" in (hints if fills_any_runtime else self.injected).keys() - self.filled:
            self.injected["runtime"] = ToolRuntime
            self.filled.add("runtime")
        self.state_keys = [
            it.field for it in self.injected.values() if isinstance(it, InjectedState) and it.field
        ]
        self._defaults = {
            it.name: it.default for it in parameters(function) or () if it.default is not it.empty
        }
        has_own_async = getattr(self.tool, "coroutine", type(self.tool)._arun is not BaseTool._arun)
        self._may_await = bool(has_own_async)
        self._must_await = self._may_await and getattr(self.tool, "func", True) is None

    @cached_property
    def spec(self) -> dict[str, Any]:
        return convert_to_openai_tool(self.tool)

    def problem_with(self, arguments: dict[str, Any]) -> str | None:
        """Also refuse what LangChain lets by: unknown arguments, and misfits of a JSON Schema."""
        given = {key: it for key, it in arguments.items() if key not in self.injected}
        shown = self.spec["function"].get("parameters", {})
        known = shown.get("properties", {})
        if (unknown := given.keys() - known) and known and not shown.get("additionalProperties"):
            return f"there is no {listing(sorted(unknown))}, only {listing(known)}"
        schema = self.tool.tool_call_schema if self.tool.args_schema is not None else None
        if isinstance(schema, type) and issubclass(schema, pydantic.BaseModel):
            return refusal_by(schema, given)
        from towpath.runtime.inputs.json_schema import misfits

        return on_one_line(misfits(given, shown)) or None

    def run(self, call: ToolCall, is_async: bool) -> MaybeAsync[Any]:
        attempt = running_attempt("A tool")
        state = state_around(attempt) | {"messages": [*conversation_of(attempt)]}
        runtime = tool_runtime(attempt, state, call.id, task_config(attempt), [self.tool])
        return self.run_with(call, runtime, is_async)

    def run_with(
        self, call: ToolCall, runtime: ToolRuntime[Any, Any], is_async: bool
    ) -> MaybeAsync[Any]:
        # What a model gives for an injected parameter is never used.
        given = {key: it for key, it in call.arguments.items() if key not in self.injected}
        full = {
            "type": "tool_call",
            "id": call.id,
            "name": call.name,
            "args": given | dict(self._filled(runtime)),
        }
        if self._must_await or (is_async and self._may_await):
            reply = yield self.tool.ainvoke(full, runtime.config)
        else:
            reply = yield from off_the_loop(
                lambda: self.tool.invoke(full, runtime.config), is_async
            )
        # With `handle_tool_error`, LangChain has made a reply of the exception.
        is_error = getattr(reply, "status", None) == "error"
        if is_error and (attempt := current_attempt.get()) and has_effect_in_doubt(attempt):
            raise ToolException(reply.text)
        return reply

    def check_store(self, runtime: ToolRuntime[Any, Any]) -> None:
        """Raise if the tool asks for the store, and the graph has none."""
        marks = self.injected.values()
        if runtime.store is None and any(isinstance(it, InjectedStore) for it in marks):
            raise ValueError(
                "Cannot inject store into tools with InjectedStore annotations - please "
                "compile your graph with a store."
            )

    def _filled(self, runtime: ToolRuntime[Any, Any]) -> Iterator[tuple[str, Any]]:
        for name, mark in self.injected.items():
            if mark is ToolRuntime:
                yield name, runtime
            elif isinstance(mark, type):  # LangGraph's own ToolRuntime, which pydantic insists on.
                yield name, mark(**{it.name: getattr(runtime, it.name) for it in fields(mark)})
            elif isinstance(mark, InjectedStore):
                self.check_store(runtime)
                if (base := langgraphs_own("store.base", "BaseStore")) is not None:
                    base.register(BaseStore)  # The parameter may be annotated with that.
                yield name, runtime.store
            elif isinstance(mark, InjectedState):
                yield name, self._from_state(name, mark.field, runtime.state)

    def _from_state(self, parameter: str, key: str | None, state: Any) -> Any:
        state = {"messages": state} if isinstance(state, list) else state
        if key is None:
            return state
        values = state if isinstance(state, dict) else vars(state)
        return (
            values.get(key, self._defaults[parameter])
            if parameter in self._defaults
            else values[key]
        )


def needs_langchain(given: Any) -> bool:
    """Return whether this is a LangChain tool, or a function with parameters to inject."""
    bound = given.keywords if isinstance(given, partial) else ()
    hints = [hint for name, hint in _hints(without_partials(given)).items() if name not in bound]
    takes_config = any(RunnableConfig in (hint, *typing.get_args(hint)) for hint in hints)
    return (
        isinstance(given, BaseTool)
        or takes_config
        or any(mark for it in hints for mark in _marks(it))
    )


def needs_binding(model: Any, tools: Sequence[Any], num_builtin: int = 0) -> bool:
    """Return whether a model has no tools bound yet, and raise if it has others than these."""
    steps = getattr(model, "steps", [model])
    bound = next(
        (it.kwargs["tools"] for it in steps if "tools" in vars(it).get("kwargs", ())), None
    )
    if bound is None:
        return True
    specs = (it.get("function", it) if isinstance(it, dict) else vars(it) for it in bound)
    offered, given = [it.get("name") for it in specs], [it.name for it in tools]
    if set(given) <= set(offered) and len(offered) == len(given) + num_builtin:
        return False
    raise ValueError(
        f"The model has other tools bound to it than the agent has: {offered} and not {given}. "
        "Give the model without bind_tools(), and the agent binds its own."
    )


def tool_runtime(
    attempt: Attempt | None, state: Any, id: str, config: Any, tools: Sequence[BaseTool]
) -> ToolRuntime[Any, Any]:
    runtime = (runtime_in(config) or Runtime[Any]()) if attempt is None else task_runtime(attempt)
    return ToolRuntime(
        state,
        runtime.context,
        config,
        runtime.stream_writer,
        id,
        runtime.store,
        [*tools],
        runtime.execution_info,
        runtime.server_info,
    )


def state_around(attempt: Attempt | None) -> Any:
    """Return the state of the attempt's graph, so that a Send need not carry and store it."""
    body = None if attempt is None else getattr(attempt.task.node, "body", None)
    return {} if body is None else body.state_for(attempt)


def _hints(function: Any) -> dict[str, Any]:
    with suppress(NameError, TypeError):
        return type_hints(function)
    return {}


def _marks(hint: Any) -> Iterator[Any]:
    """Yield the marks of injection in a type hint: a `ToolRuntime` class, or an instance.

    Without the alias, `langchain.tools` has LangGraph's own marks, which count as Towpath's do.
    """
    origin = typing.get_origin(hint) or hint
    if origin is ToolRuntime or (
        origin is not None and origin is langgraphs_own("prebuilt", "ToolRuntime")
    ):
        yield origin
    elif isinstance(hint, type) and issubclass(hint, InjectedToolArg):
        yield from _marks(hint())
    elif isinstance(hint, langgraphs_own("prebuilt", "InjectedState") or ()):
        yield InjectedState(hint.field)
    elif isinstance(hint, langgraphs_own("prebuilt", "InjectedStore") or ()):
        yield InjectedStore()
    elif isinstance(hint, InjectedToolArg):
        yield hint
    else:
        for part in typing.get_args(hint):
            yield from _marks(part)


def _is_filled(mark: Any) -> bool:
    """Return whether the graph gives the value for a parameter with this mark."""
    return isinstance(mark, type | InjectedState | InjectedStore)


def _as_function(given: Any) -> Any:
    """Return an effect as a plain function, from which LangChain can read that it is async."""
    if isinstance(given, partial):
        raise InvalidFlowError(
            f"The tool {given!r:.80} is a partial, which LangChain cannot fill parameters of. "
            "Define a function that calls it."
        )
    if not isinstance(given, Effect):
        return given

    def call(*args: Any, **kwargs: Any) -> Any:
        return given(*args, **kwargs)

    async def acall(*args: Any, **kwargs: Any) -> Any:
        return await given(*args, **kwargs)

    function = wraps(given._function)(acall if given._is_async else call)
    function.__name__ = given.name
    return function
