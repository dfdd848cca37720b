"""The nodes of `create_react_agent` that call its model."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from langchain_core.messages import AIMessage, SystemMessage, ToolMessage
from langchain_core.runnables import Runnable, RunnableBinding, RunnableSequence

from towpath.agents.chat import value_in
from towpath.agents.models import has_tools
from towpath.common.callables import is_async as is_async_function
from towpath.compat.config import task_config
from towpath.core.errors import BudgetExceededError
from towpath.graph.nodes.base import BuiltInNode
from towpath.graph.nodes.callables import calls_of
from towpath.runtime.drivers.maybe_async import MaybeAsync, off_the_loop
from towpath.runtime.tasks.api import runtime_of
from towpath.runtime.tasks.attempt import Attempt
from towpath.system.extras import needing

_OUT_OF_STEPS = "Sorry, need more steps to process this request."


class ModelSource:
    """A model, its name for LangChain to look up, or a function of the state that picks one."""

    def __init__(self, model: Any, tools: Sequence[Any]) -> None:
        if isinstance(model, str):
            with needing("langchain", "A model that is given by its name"):
                from langchain.chat_models import init_chat_model
            model = init_chat_model(model)
        if tools and isinstance(model, Runnable) and not has_tools(model):
            model = model.bind_tools(tools)  # type: ignore[attr-defined]
        self._model = model

    def model_for(self, state: Any, attempt: Attempt) -> MaybeAsync[Any]:
        if isinstance(self._model, Runnable):
            return self._model
        pick = partial(self._model, state, runtime_of(attempt))
        return (yield from off_the_loop(pick, attempt.is_async and not is_async_function(pick)))


class CallModel(BuiltInNode):
    def __init__(self, source: ModelSource, prompt: Any, name: str | None) -> None:
        self._source = source
        self._prompt = SystemMessage(prompt) if isinstance(prompt, str) else prompt
        is_fixed = isinstance(self._prompt, SystemMessage | None)
        self._make_prompt = None if is_fixed else calls_of(self._prompt)
        self._name = name

    def _steps(self, state: Any, attempt: Attempt, is_async: bool) -> MaybeAsync[Any]:
        messages = value_in(state, "llm_input_messages") or value_in(state, "messages")
        _check_calls_are_answered(messages)
        model = yield from self._source.model_for(state, attempt)
        given = [self._prompt, *messages] if self._prompt is not None else messages
        if (calls := self._make_prompt) is not None:
            shown = (
                state | {"messages": messages}
                if isinstance(state, dict)
                else state.model_copy(update={"messages": messages})
            )
            make = partial(calls.best(is_async), shown)
            given = yield from off_the_loop(make, is_async and calls.awaited is None)
        reply = yield (model.ainvoke if is_async else model.invoke)(given, task_config(attempt))
        reply.name = self._name
        with suppress(BudgetExceededError):  # It is recorded, and no task starts after it.
            runtime_of(attempt).spend(
                tokens=(getattr(reply, "usage_metadata", None) or {}).get("total_tokens", 0)
            )
        if self._is_out_of_steps(reply, value_in(state, "remaining_steps")):
            reply = AIMessage(_OUT_OF_STEPS, id=reply.id)
        return {"messages": [reply]}

    def _is_out_of_steps(self, reply: Any, left: int | None) -> bool:
        if left is None or not isinstance(reply, AIMessage):
            return False
        return left < 2 if reply.tool_calls else left < 1


class Respond(BuiltInNode):
    def __init__(self, source: ModelSource, response_format: Any) -> None:
        self._source = source
        self._prompt, self._schema = (
            response_format if isinstance(response_format, tuple) else (None, response_format)
        )

    def _steps(self, state: Any, attempt: Attempt, is_async: bool) -> MaybeAsync[Any]:
        system = [] if self._prompt is None else [SystemMessage(self._prompt)]
        model = _bare((yield from self._source.model_for(state, attempt))).with_structured_output(
            self._schema
        )
        messages = [*system, *value_in(state, "messages")]
        return {
            "structured_response": (
                yield (model.ainvoke if is_async else model.invoke)(messages, task_config(attempt))
            )
        }


def _parts(model: Any) -> list[Any]:
    return list(model.steps) if isinstance(model, RunnableSequence) else [model]


def _bare(model: Any) -> Any:
    """The chat model itself, without the tools that are bound to it."""
    unbound = (it.bound if isinstance(it, RunnableBinding) else it for it in _parts(model))
    return next((it for it in unbound if hasattr(it, "with_structured_output")), model)


def _check_calls_are_answered(messages: Sequence[Any]) -> None:
    answered = {it.tool_call_id for it in messages if isinstance(it, ToolMessage)}
    calls = (call for it in messages if isinstance(it, AIMessage) for call in it.tool_calls)
    if open := [call for call in calls if call["id"] not in answered]:
        raise ValueError(
            "Found AIMessages with tool_calls that do not have a corresponding ToolMessage. Add "
            f"one for each, or remove those messages. The first calls are {open[:3]}."
        )
