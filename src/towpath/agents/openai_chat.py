"""A chat model behind OpenAI's Chat Completions API, through the official client."""

import os
from collections.abc import Awaitable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, cast
from urllib.parse import urlsplit

from towpath.agents import chat
from towpath.agents.deltas import StreamedMessage
from towpath.agents.outages import as_retryable
from towpath.agents.replies import check_reply, has_failed
from towpath.agents.streaming import Tokens
from towpath.agents.transcript import sendable
from towpath.core.errors import InvalidFlowError, Retryable
from towpath.system.extras import needing

_OPENAI = "https://api.openai.com/v1"


class OpenAIChat:
    """`client` is an `OpenAI` or an `AsyncOpenAI`. `options` go into each request.

    A call gives the reply as a dict, or with an async client a coroutine of it. The client's own
    retries are off: an error that is worth one is raised as `Retryable`, for the task's policy.
    """

    def __init__(self, name: str, *, client: Any = None, **options: Any) -> None:
        with needing("openai", "OpenAIChat", "agents"):
            import openai
        if not isinstance(client, openai.OpenAI | openai.AsyncOpenAI | None):
            raise InvalidFlowError(
                f"client must be an openai.OpenAI or AsyncOpenAI, not {client!r:.60}."
            )
        if own := options.keys() & {"api_key", "base_url", "max_retries"}:
            raise InvalidFlowError(
                f"{min(own)} is an option of the client: OpenAIChat(name, client=OpenAI(...))."
            )
        self.name = name
        self._is_async = isinstance(client, openai.AsyncOpenAI)
        self._client: Any = client and client.with_options(max_retries=0)
        self._options = options

    def __call__(
        self, messages: str | Sequence[Mapping[str, Any]], tools: Sequence[Mapping[str, Any]] = ()
    ) -> Any:
        given = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        reply = self._send(chat.as_unicode(self._convert([*map(sendable, given)])), tools)
        return _achecked(reply) if self._is_async else _checked(reply)

    def __repr__(self) -> str:
        return f"<OpenAIChat {self.name!r}>"

    @cached_property
    def _origin(self) -> chat.Origin:
        """The model and the server that its replies come from, without any password."""
        if self._client is None:
            return {"model": self.name, "server": _host(os.environ.get("OPENAI_BASE_URL", _OPENAI))}
        return {"model": self.name, "server": _host(str(self._client.base_url))}

    def _convert(self, messages: list[chat.Message]) -> list[dict[str, Any]]:
        return chat.to_openai(messages, self._origin)

    def _send(self, messages: list[dict[str, Any]], tools: Sequence[Mapping[str, Any]]) -> Any:
        """Send these very messages, and return the reply even if it is empty or has failed."""
        tools = [*tools, *(it for it in self._options.get("tools") or () if it not in tools)]
        reply = _Reply(self._origin, {it.get("function", {}).get("name") for it in tools})
        request = {
            "model": self.name,
            "messages": messages,
            "stream": reply.tokens.are_wanted,
        } | self._options
        if tools:
            request["tools"] = tools
        if request["stream"]:
            request.setdefault("stream_options", {"include_usage": True})
        return (self._aask if self._is_async else self._ask)(request, reply)

    def _ask(self, request: dict[str, Any], reply: "_Reply") -> dict[str, Any]:
        if self._client is None:  # Not sooner, so that a flow can be loaded with no key at hand.
            from openai import OpenAI

            self._client = OpenAI(max_retries=0)
        try:
            response = self._client.chat.completions.create(**request)
            if not request["stream"]:
                return reply.whole(response)
            with response:
                for chunk in response:
                    reply.add(chunk)
        except Exception as error:
            raise as_retryable(error)  # noqa: B904
        return reply.gathered()

    async def _aask(self, request: dict[str, Any], reply: "_Reply") -> dict[str, Any]:
        try:
            response = await self._client.chat.completions.create(**request)
            if not request["stream"]:
                return reply.whole(response)
            async with response:
                async for chunk in response:
                    reply.add(chunk)
        except Exception as error:
            raise as_retryable(error)  # noqa: B904
        return reply.gathered()


class _Reply:
    """Builds a reply's dict, from a whole response or from the chunks of a stream."""

    def __init__(self, origin: chat.Origin, tools: Collection[str]) -> None:
        self.tokens = Tokens()
        self._origin = origin
        self._streamed = StreamedMessage(tools)
        self._usage: Any = None
        self._finish_reason: str | None = None
        self._ends_with_usage = False

    def whole(self, response: Any) -> dict[str, Any]:
        """Return the reply in a response that was not streamed."""
        choice = self._choice_in(response)
        if not (choice.get("message") or self._finish_reason):
            raise Retryable(f"The server's reply has no message: {response!r:.300}")
        return self._message(choice.get("message") or {})

    def add(self, chunk: Any) -> None:
        """Take in one chunk of a stream, and emit its text."""
        choice = self._choice_in(chunk)
        self._ends_with_usage = not choice and self._usage is not None
        self._streamed.add(delta := choice.get("delta") or {})
        self.tokens.emit(chat.text_of(delta) or delta.get("refusal"))

    def gathered(self) -> dict[str, Any]:
        """Return the reply that the chunks have made up. Some servers give no finish_reason."""
        if not (self._finish_reason or self._ends_with_usage or self._streamed.has_whole_calls):
            raise Retryable("The stream ended before the model had finished its reply.")
        message = self._streamed.message()
        return self._message(message | {"content": message.get("content") or None})

    def _choice_in(self, response: Any) -> dict[str, Any]:
        """Return the first choice of a response or a chunk, and note its usage and its end."""
        body = response.to_dict(warnings=False) if hasattr(response, "to_dict") else {}
        choices = (it for it in body.get("choices") or () if it and not it.get("index"))
        choice: dict[str, Any] = next(choices, {})
        if error := body.get("error") or choice.get("error"):
            raise _server_error(error)
        self._usage = body.get("usage") or self._usage
        # OpenRouter may say "stop" where the provider behind it has reported a failure.
        reasons = (self._finish_reason, choice.get("native_finish_reason"))
        failure = next(filter(has_failed, reasons), None)
        self._finish_reason = failure or choice.get("finish_reason") or self._finish_reason
        return choice

    def _message(self, given: dict[str, Any]) -> dict[str, Any]:
        calls = [
            {key: value for key, value in it.items() if key != "index"}
            | {"type": it.get("type") or "function", "function": it.get("function") or {}}
            for it in given.get("tool_calls") or ()
        ]
        optional = given | {"tool_calls": calls, "usage": self._usage}
        message = {key: it for key, it in optional.items() if it not in (None, [])} | {
            "role": "assistant",
            "content": given.get("content") or given.get("refusal"),
            "id": self.tokens.id,
            "finish_reason": self._finish_reason,
        }
        return chat.with_origin(message, self._origin)


def _server_error(error: Any) -> Exception:
    """Return an exception for an error that the server has sent with a status of 200."""
    from openai import OpenAIError

    raised: Any = OpenAIError(f"The server has sent an error: {error!s:.1000}")
    raised.body = error if isinstance(error, dict) else {"message": error}
    return cast(Exception, raised)


def _checked(reply: dict[str, Any]) -> dict[str, Any]:
    check_reply(reply, reply["finish_reason"], reply.get("refusal"))
    return reply


async def _achecked(reply: Awaitable[dict[str, Any]]) -> dict[str, Any]:
    return _checked(await reply)


def _host(url: str) -> str:
    return urlsplit(url).netloc.rpartition("@")[2]
