"""A chat model that follows a script, with tool calls and streaming."""

import json
import re
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.utils.function_calling import convert_to_openai_tool


def call(tool, id=None, /, **arguments):
    return {"name": tool, "args": arguments, "id": id or f"call-{tool}", "type": "tool_call"}


def scripted(*replies, **fields):
    """A reply is text, a call, a list of calls, a message, an error, or a function of the prompt.

    The model gives them in turn. With `by_prompt=True` it gives the one whose place is the number
    of AI messages in the prompt, so that a new process carries on where another has stopped.
    """
    return ScriptedModel(replies=list(replies), **fields)


class ScriptedModel(BaseChatModel):
    replies: list[Any]
    by_prompt: bool = False
    prompts: list[Any] = []  # noqa: RUF012 - pydantic copies it.
    offered: list[Any] = []  # noqa: RUF012 - The names of the tools that came with each prompt.

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **options):
        return self.bind(tools=[convert_to_openai_tool(it) for it in tools], **options)

    def _reply(self, messages, tools=(), **_):
        turn = sum(it.type == "ai" for it in messages) if self.by_prompt else len(self.prompts)
        self.prompts.append(list(messages))
        self.offered.append([it.get("function", it).get("name") for it in tools])
        reply = self.replies[turn]
        reply = reply(messages) if callable(reply) else reply
        if isinstance(reply, Exception):
            raise reply
        if isinstance(reply, dict | list):
            return AIMessage("", tool_calls=[reply] if isinstance(reply, dict) else reply)
        return AIMessage(reply) if isinstance(reply, str) else reply.model_copy()

    def _generate(self, messages, stop=None, run_manager=None, **options):
        return ChatResult(generations=[ChatGeneration(message=self._reply(messages, **options))])

    def _stream(self, messages, stop=None, run_manager=None, **options):
        reply = self._reply(messages, **options)
        calls = [
            {"name": it["name"], "args": json.dumps(it["args"]), "id": it["id"], "index": place}
            for place, it in enumerate(reply.tool_calls)
        ]
        for word in re.findall(r"\s*\S+", reply.text):
            yield ChatGenerationChunk(message=AIMessageChunk(word))
        last = AIMessageChunk(
            "", tool_call_chunks=calls, usage_metadata=reply.usage_metadata, chunk_position="last"
        )
        yield ChatGenerationChunk(message=last)
