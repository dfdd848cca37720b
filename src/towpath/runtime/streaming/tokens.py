"""Catches what LangChain's models and tools do inside a task. Imported on use."""

from typing import Any, TypeVar
from uuid import UUID

from towpath.runtime.streaming.messages import tell_message
from towpath.runtime.streaming.persist import persist_chunk
from towpath.runtime.task_config import TAG_NOSTREAM
from towpath.runtime.tasks.attempt import Attempt
from towpath.system.extras import needing

with needing("langchain-core", "Streaming tokens"):
    from langchain_core.callbacks import BaseCallbackHandler

T = TypeVar("T")


class OwnHandler(BaseCallbackHandler):
    run_inline = True  # Else an async model hands each token to a thread, and their order is lost.

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt


class LifeSigns(OwnHandler):
    """For an idle time-out."""

    def _beat(self, *_: Any, **details: Any) -> None:
        self._attempt.beat()

    on_llm_start = on_chat_model_start = on_llm_new_token = on_llm_end = _beat
    on_chain_start = on_chain_end = on_tool_start = on_tool_end = _beat
    on_retriever_start = on_retriever_end = on_custom_event = _beat


class TokenHandler(OwnHandler):
    """For `messages` mode."""

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._metadata: dict[UUID, dict[str, Any]] = {}
        self._streamed: set[UUID] = set()

    # A model streams, even under `invoke`, if one of its handlers has these two.
    def tap_output_iter(self, run_id: UUID, output: T) -> T:
        return output

    def tap_output_aiter(self, run_id: UUID, output: T) -> T:
        return output

    def on_chat_model_start(self, *_: Any, run_id: UUID, **details: Any) -> None:
        tags = [tag for tag in details.get("tags") or () if not tag.startswith("seq:step")]
        if TAG_NOSTREAM not in tags:
            metadata = details.get("metadata") or {}
            self._metadata[run_id] = metadata | {"tags": tags} if tags else metadata

    def on_llm_new_token(self, *_: Any, run_id: UUID, **details: Any) -> None:
        self._tell(run_id, details.get("chunk"), is_token=True)

    def on_llm_end(self, response: Any, *, run_id: UUID, **_: Any) -> None:
        if response.generations and response.generations[0]:
            self._tell(run_id, response.generations[0][0], is_token=False)
        self._metadata.pop(run_id, None)

    def _tell(self, run_id: UUID, generation: Any, is_token: bool) -> None:
        message = getattr(generation, "message", None)
        if message is not None and run_id in self._metadata and not self._attempt.is_cancelled:
            tell_message(self._attempt, message, self._metadata[run_id], is_token)
            is_news = is_token or run_id not in self._streamed
            self._streamed.add(run_id)
            if (
                is_news
                and self._attempt.flow.options.persists_stream
                and (text := str(message.text))
            ):
                persist_chunk(self._attempt, "token", {"text": text, "message": message.id})
