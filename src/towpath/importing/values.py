"""Storing values that LangGraph has decoded, with Towpath's classes in the place of its own."""

from collections.abc import Callable
from typing import Any

from towpath.core.errors import LimitError, SerializationError
from towpath.core.policies.limits import DEFAULT_LIMITS
from towpath.core.policies.timeout import TimeoutPolicy
from towpath.core.state.questions import Interrupt
from towpath.core.superstep.commands import Command, Overwrite, Send
from towpath.core.values import ATOMS, NOTHING
from towpath.journal.codec.encoding import Codec
from towpath.journal.codec.form import Form, Unstorable
from towpath.store.base import Item, SearchItem


def is_of_langgraph(cls: type) -> bool:
    """Return whether LangGraph itself has defined the class."""
    return str(cls.__module__).partition(".")[0] == "langgraph"


def base_called(value: object, name: str) -> Any:
    """Return LangGraph's class of this name if the value is an instance of it, and else None."""
    bases = (it for it in type(value).__mro__ if it.__name__ == name and is_of_langgraph(it))
    return next(bases, None)


def timeout_of(send: Any) -> TimeoutPolicy | None:
    """Return the time-out of one of LangGraph's Sends."""
    timeout = getattr(send, "timeout", None)
    return None if timeout is None else TimeoutPolicy.coerce(_policy(timeout))


def _policy(it: Any) -> TimeoutPolicy:
    return TimeoutPolicy(
        run_timeout=it.run_timeout, idle_timeout=it.idle_timeout, refresh_on=it.refresh_on
    )


def _item_fields(it: Any) -> dict[str, Any]:
    names = ("namespace", "key", "value", "created_at", "updated_at")
    return {name: getattr(it, name) for name in names}


_COUNTERPARTS: dict[str, Callable[[Any], Any]] = {
    "Command": lambda it: Command(
        graph=it.graph,
        update=it.update,
        resume=NOTHING if it.resume is None else it.resume,
        goto=it.goto,
    ),
    "Interrupt": lambda it: Interrupt(it.value, it.id, getattr(it, "response_schema", None)),
    "Item": lambda it: Item(**_item_fields(it)),
    "Overwrite": lambda it: Overwrite(it.value),
    "SearchItem": lambda it: SearchItem(**_item_fields(it), score=it.score),
    "Send": lambda it: Send(it.node, it.arg, timeout=timeout_of(it)),
    "TimeoutPolicy": _policy,
}


class TranslatingCodec(Codec):
    """Encodes an instance of one of LangGraph's classes, at any depth, as Towpath's counterpart."""

    def __init__(self) -> None:
        super().__init__(DEFAULT_LIMITS, portable=True)

    def form_of(self, value: Any) -> Form:
        if not is_of_langgraph(type(value)):
            return super().form_of(value)
        if (translate := _COUNTERPARTS.get(type(value).__name__)) is None:
            raise Unstorable(value, "Towpath has no counterpart of that class")
        form = super().form_of(translate(value))
        return form._replace(split=lambda it: form.split(translate(it)), opaque=True)


class Interner:
    """Keeps one copy of the items that a thread's checkpoints have in common.

    A saver decodes the whole conversation for each checkpoint, which would otherwise take memory
    that grows with the square of its length.
    """

    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self._known: dict[str | bytes, Any] = {}

    def intern(self, value: Any) -> Any:
        """Return an equal value, whose items are shared with those that were seen before."""
        if type(value) is list:
            return [self._one(item) for item in value]
        if type(value) is dict:
            return {key: self.intern(item) for key, item in value.items()}
        return self._one(value)

    def _one(self, item: Any) -> Any:
        if type(item) in ATOMS:
            return self._known.setdefault(item, item) if type(item) is str else item
        try:
            return self._known.setdefault(self._codec.store(item, "a value").data, item)
        except (
            SerializationError,
            LimitError,
        ):  # If it is needed, storing it will say where it is.
            return item
