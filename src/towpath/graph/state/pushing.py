"""What a node can stream and write to its state before it returns: messages and UI components."""

from typing import Any, Literal, TypedDict

from towpath.compat.config import get_config, task_config
from towpath.compat.direct_writes import StateAccess
from towpath.compat.emitter import emit_message
from towpath.core.errors import InvalidUpdateError
from towpath.runtime.tasks.api import writer_of
from towpath.runtime.tasks.attempt import Attempt, running_attempt
from towpath.system.extras import needing
from towpath.system.ids import random_uuid


class UIMessage(TypedDict):
    """Asks a chat page to show the component called `name` with these properties."""

    type: Literal["ui"]
    id: str
    name: str
    props: dict[str, Any]
    metadata: dict[str, Any]


class RemoveUIMessage(TypedDict):
    """Asks a chat page to take away the component with this id."""

    type: Literal["remove-ui"]
    id: str


AnyUIMessage = UIMessage | RemoveUIMessage


def push_message(message: Any, *, state_key: str | None = "messages") -> Any:
    """Send a message, which needs an id, to the `messages` mode now, and return it as an object.

    It is also written to `state_key` together with what the node returns, unless that is None.
    """
    attempt = running_attempt("push_message()")
    with needing("langchain-core", "push_message"):
        from langchain_core.messages import convert_to_messages
    [message] = convert_to_messages([message])
    if message.id is None:
        raise ValueError("Message ID is required. Give the message that you push an `id`.")
    if not attempt.is_cancelled:
        emit_message(attempt, message, task_config(attempt)["metadata"], is_token=True)
    _write(attempt, state_key, message)
    return message


def push_ui_message(
    name: str,
    props: dict[str, Any],
    *,
    id: str | None = None,
    metadata: dict[str, Any] | None = None,
    message: Any = None,
    state_key: str | None = "ui",
    merge: bool = False,
) -> UIMessage:
    """Send a component to the `custom` mode now, write it to `state_key`, and return it.

    It belongs beside `message`. With `merge`, its `props` add to those of the one with its `id`.
    """
    attempt = running_attempt("push_ui_message()")
    tags = get_config().get("tags") or None
    details = {"merge": merge, "run_id": None, "tags": tags, "name": None} | (metadata or {})
    beside = message.get("id") if isinstance(message, dict) else getattr(message, "id", None)
    if beside:
        details["message_id"] = beside
    pushed = UIMessage(type="ui", id=id or random_uuid(), name=name, props=props, metadata=details)
    writer_of(attempt)(pushed)
    _write(attempt, state_key, pushed)
    return pushed


def delete_ui_message(id: str, *, state_key: str | None = "ui") -> RemoveUIMessage:
    """Send a component's removal to the `custom` mode now, write it to the state, and return it."""
    attempt, removal = (
        running_attempt("delete_ui_message()"),
        RemoveUIMessage(type="remove-ui", id=id),
    )
    writer_of(attempt)(removal)
    _write(attempt, state_key, removal)
    return removal


def ui_message_reducer(left: Any, right: Any) -> list[AnyUIMessage]:
    """Append components. One with a known id replaces or adds to that, and a removal deletes it."""
    latest = {it.get("id"): it for it in _as_list(left)}
    removed = set()
    for new in _as_list(right):
        id, old = new.get("id"), latest.get(new.get("id"))
        if new.get("type") != "remove-ui":
            is_addition = old is not None and new.get("metadata", {}).get("merge")
            latest[id] = new | {"props": latest[id]["props"] | new["props"]} if is_addition else new
            removed.discard(id)
        elif old is None:
            raise ValueError(
                f"Attempting to delete an UI message with an ID that doesn't exist ('{id}')"
            )
        else:
            removed.add(id)
    return [it for id, it in latest.items() if id not in removed]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _write(attempt: Attempt, key: str | None, value: Any) -> None:
    if not key:
        return
    if (access := StateAccess.of(attempt)) is None:
        raise InvalidUpdateError(
            f"Task {attempt.path!r} is of a DAG, which has no key {key!r} to write to. Pass "
            "state_key=None to stream the message and no more."
        )
    access.write([(key, value)])
