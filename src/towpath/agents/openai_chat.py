"""A chat model behind OpenAI's Chat Completions API, through the official client."""

from collections.abc import Mapping, Sequence
from typing import Any

from towpath.agents.chat import to_openai
from towpath.agents.outages import as_retryable
from towpath.agents.streaming import Tokens
from towpath.core.errors import InvalidFlowError, Retryable
from towpath.system.extras import needing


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
        reply = _Reply()
        messages = (
            [{"role": "user", "content": messages}]
            if isinstance(messages, str)
            else to_openai(messages)
        )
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

    def __repr__(self) -> str:
        return f"<OpenAIChat {self.name!r}>"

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

    def __init__(self) -> None:
        self.tokens = Tokens()
        self._text: list[str] = []
        self._calls: list[dict[str, Any]] = []
        self._by_index: dict[object, dict[str, Any]] = {}
        self._usage: Any = None
        self._finish_reason: str | None = None

    def whole(self, response: Any) -> dict[str, Any]:
        """Return the reply in a response that was not streamed."""
        if not getattr(response, "choices", None):
            raise Retryable(f"The server's reply has no message: {response!r:.300}")
        self._usage, message = response.usage, response.choices[0].message
        self._finish_reason = response.choices[0].finish_reason
        calls = [call.to_dict(warnings=False) for call in message.tool_calls or ()]
        return self._message(message.content or message.refusal, calls)

    def add(self, chunk: Any) -> None:
        """Take in one chunk of a stream, and emit its text."""
        self._usage = chunk.usage or self._usage
        for choice in (chunk.choices or ())[:1]:
            self._finish_reason = choice.finish_reason or self._finish_reason
            if (delta := choice.delta) is not None:
                self._text.append(delta.content or delta.refusal or "")
                self.tokens.emit(self._text[-1])
                for part in delta.tool_calls or ():
                    self._add_to_call(part)

    def gathered(self) -> dict[str, Any]:
        """Return the reply that the chunks have made up."""
        if self._finish_reason is None:
            raise Retryable("The stream ended before the model had finished its reply.")
        return self._message("".join(self._text) or None, self._calls)

    def _add_to_call(self, part: Any) -> None:
        call = self._by_index.get(part.index)
        if call is None or (part.id and part.id != call["id"]):  # Some servers number them all 0.
            call = self._by_index[part.index] = {
                "id": part.id,
                "type": "function",
                "function": {"name": "", "arguments": ""},
            }
            self._calls.append(call)
        if part.function is not None:
            call["function"]["name"] = part.function.name or call["function"]["name"]
            call["function"]["arguments"] += part.function.arguments or ""

    def _message(self, text: str | None, calls: list[dict[str, Any]]) -> dict[str, Any]:
        extras = {"tool_calls": calls, "usage": self._usage and self._usage.to_dict(warnings=False)}
        message = {
            "role": "assistant",
            "content": text,
            "id": self.tokens.id,
            "finish_reason": self._finish_reason,
        }
        return message | {key: it for key, it in extras.items() if it}
