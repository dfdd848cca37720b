"""One way to ask the three kinds of model: LangChain's, `OpenAIChat`, and any callable."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any
from uuid import uuid4

from towpath.agents import chat
from towpath.agents.chat import Message
from towpath.agents.openai_chat import OpenAIChat
from towpath.agents.outages import as_retryable
from towpath.agents.streaming import Tokens, is_quiet
from towpath.agents.usage import Price, Usage, charge, check_price
from towpath.common.callables import is_async as is_async_function
from towpath.compat.config import task_config
from towpath.compat.metadata import TAG_NOSTREAM
from towpath.core.errors import BudgetExceededError, InvalidFlowError
from towpath.graph.nodes.callables import is_runnable
from towpath.graph.state.messages import has_langchain
from towpath.runtime.drivers.maybe_async import MaybeAsync, off_the_loop
from towpath.runtime.tasks.attempt import Attempt
from towpath.system.diagnostics import warn

_CHARACTERS_A_TOKEN = 4


class Model:
    """A user's model with an agent's tools, whose calls are streamed and charged to the budget."""

    def __init__(self, model: Any, tools: Sequence[dict[str, Any]], price: Price | None) -> None:
        if not (callable(model) or is_runnable(model)):
            raise InvalidFlowError(
                "A model is a LangChain chat model, OpenAIChat(name), or a function of messages "
                f"and tools, not {model!r:.60}."
            )
        check_price(price)
        if tools and hasattr(model, "bind_tools"):
            model = model.bind_tools(tools)
        elif tools and is_runnable(model) and not has_tools(model):
            warn(
                f"The model is a {type(model).__name__}, which has no bind_tools, so it is not "
                "told of the agent's tools. Pass the chat model itself, or bind them before you "
                "wrap it."
            )
        self._model = model
        self._tools = list(tools)
        self._price = price

    def ask(
        self, system: str | None, history: Sequence[Message], attempt: Attempt, is_async: bool
    ) -> MaybeAsync[Message]:
        """Return the model's reply to the conversation.

        A reply that spends the budget is still returned and recorded, and no task starts after it.
        """
        messages = chat.messages_in([("system", system)]) if system else []
        messages += chat.with_every_call_answered(history)
        ask = self._ask_runnable if is_runnable(self._model) else self._ask_function
        try:
            reply, usage = yield from ask(messages, attempt, is_async)
        except Exception as error:
            raise as_retryable(error)  # noqa: B904
        if attempt.flow.machine.usage is not None:
            with suppress(BudgetExceededError):
                charge(attempt, usage or _estimate(messages, reply), self._price)
        return reply

    def _ask_runnable(
        self, messages: list[Message], attempt: Attempt, is_async: bool
    ) -> MaybeAsync[tuple[Message, Usage | None]]:
        own = task_config(attempt)
        config = own | {"tags": [*own["tags"], *[TAG_NOSTREAM] * is_quiet.get()]}
        reply = yield (self._model.ainvoke if is_async else self._model.invoke)(messages, config)
        if isinstance(reply, str):
            return chat.assistant_message(reply), None
        [reply] = chat.messages_in([reply])
        if any(reply.id == it.id for it in messages):  # A cached reply would replace its twin.
            reply = reply.model_copy(update={"id": str(uuid4())})
        reply = chat.with_distinct_calls(reply)
        _warn_if_cut(reply.response_metadata.get("finish_reason"), attempt)
        used = getattr(reply, "usage_metadata", None)
        return reply, Usage(used["input_tokens"], used["output_tokens"]) if used else None

    def _ask_function(
        self, messages: list[Message], attempt: Attempt, is_async: bool
    ) -> MaybeAsync[tuple[Message, Usage | None]]:
        model = self._model
        is_own = isinstance(model, OpenAIChat)
        may_block = not (model._is_async if is_own else is_async_function(model))
        reply = yield from off_the_loop(
            lambda: model(chat.to_openai(messages), self._tools), is_async and may_block
        )
        fields = _as_fields(reply)
        message = chat.from_openai(fields if is_own else fields | {"id": None})
        if not attempt.has_streamed:
            Tokens(message["id"] if isinstance(message, dict) else message.id).emit(
                chat.text_of(message)
            )
        _warn_if_cut(fields.get("finish_reason"), attempt)
        if (usage := _usage_in(fields.get("usage") or {})) is None:
            return message, None
        if has_langchain():
            counts = {"input_tokens": usage.input, "output_tokens": usage.output}
            message.usage_metadata = counts | {"total_tokens": sum(counts.values())}
        return message, usage


def has_tools(model: Any) -> bool:
    """Return whether tools are bound to the model, or to a runnable inside it."""
    own = vars(model)
    inner = (own.get("bound"), own.get("runnable"), *getattr(model, "steps", ()))
    return "tools" in own.get("kwargs", ()) or any(map(has_tools, filter(is_runnable, inner)))


def _warn_if_cut(reason: object, attempt: Attempt) -> None:
    if reason in ("length", "content_filter"):
        warn(
            f"The model's reply in {attempt.path!r} is not whole: its finish_reason is {reason!r}."
        )


def _usage_in(used: Mapping[str, Any]) -> Usage | None:
    read = used.get("prompt_tokens") or used.get("input_tokens") or 0
    written = used.get("completion_tokens") or used.get("output_tokens") or 0
    read = read or max((used.get("total_tokens") or 0) - written, 0)
    return Usage(read, written, used.get("cost")) if read or written or used.get("cost") else None


def _as_fields(reply: Any) -> dict[str, Any]:
    """Return what a function has replied as a dict in OpenAI's format, or raise."""
    if isinstance(reply, str):
        return {"content": reply}
    if hasattr(reply, "role") and hasattr(reply, "model_dump"):  # The openai client's own.
        reply = reply.model_dump()
    if not isinstance(reply, Mapping) or reply.keys().isdisjoint({"content", "tool_calls"}):
        raise TypeError(
            f"The model returned {reply!r:.80}. Return text, or a message in OpenAI's chat format: "
            '{"role": "assistant", "content": ..., "tool_calls": [...]}.'
        )
    calls = reply.get("tool_calls") or []
    if not isinstance(calls, list | tuple) or not all(map(_is_call, calls)):
        raise TypeError(
            f"The model's tool_calls are {calls!r:.80}. Give a list in OpenAI's format: "
            '[{"function": {"name": ..., "arguments": {...}}}].'
        )
    return dict(reply)


def _is_call(call: Any) -> bool:
    return isinstance(call, Mapping) and isinstance(call.get("function"), Mapping)


def _estimate(messages: Sequence[Message], reply: Message) -> Usage:
    """Guess the usage of a model that reports none, so that a budget still bounds it."""
    read, written = (len(json.dumps(chat.to_openai(it), default=str)) for it in (messages, [reply]))
    return Usage(read // _CHARACTERS_A_TOKEN, written // _CHARACTERS_A_TOKEN)
