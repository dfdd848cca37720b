"""The `messages` stream mode: which messages in a task's result are news to a reader."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from towpath.common.imports import if_imported
from towpath.runtime.task_config import task_metadata

if TYPE_CHECKING:
    from towpath.runtime.tasks.attempt import Attempt


def tell_new_messages(attempt: Attempt, given: Iterable[Any], returned: Iterable[Any]) -> None:
    """Those that the task was given, or whose tokens were streamed, are left out."""
    message_class = if_imported("langchain_core.messages.base", "BaseMessage")
    emitter = attempt.flow.emitter
    if message_class is None or emitter is None:
        return
    messages = list(_among(returned, message_class))
    if not messages:
        return
    old = {message.id for message in _among(given, message_class)} - {None}
    news = [message for message in messages if message.id not in old]
    metadata = task_metadata(attempt)
    emitter.pending += (partial(tell_message, attempt, message, metadata) for message in news)


def tell_message(attempt: Attempt, message: Any, metadata: Any, is_token: bool = False) -> None:
    if not isinstance(message, dict) and message.id is None:
        message.id = str(uuid4())
    id = message["id"] if isinstance(message, dict) else message.id
    for subscription in attempt.flow.options.subscriptions:
        if is_token or id not in subscription.seen_messages:
            subscription.seen_messages.add(id)
            subscription.put(attempt.flow.ns, "messages", (message, metadata))


def _among(values: Iterable[Any], message_class: type, depth: int = 2) -> Iterator[Any]:
    for value in values:
        if isinstance(value, message_class):
            yield value
        elif depth and isinstance(value, list | tuple | dict):
            inner = value.values() if isinstance(value, dict) else value
            yield from _among(inner, message_class, depth - 1)
