"""What one call of a flow is given besides its input. A nested flow inherits most of it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from towpath.runtime.config import Config, read_config
from towpath.runtime.task_config import ambient_config, without_token_handlers

if TYPE_CHECKING:
    from towpath.runtime.streaming.emitter import StreamEmitter
    from towpath.runtime.streaming.subscription import Subscription
    from towpath.runtime.tasks.attempt import Attempt
    from towpath.runtime.tracing import Trace

Durability = Literal["sync", "async", "exit"]


class RunControl:
    """Passed as `control=`, it lets any thread stop a graph at the end of its present step."""

    def __init__(self) -> None:
        self.drain_reason: str | None = None

    def request_drain(self, reason: str = "shutdown") -> None:
        self.drain_reason = reason

    @property
    def drain_requested(self) -> bool:
        return self.drain_reason is not None


@dataclass(slots=True)
class RunOptions:
    config: Config
    emitter: type[StreamEmitter]
    parent: Attempt | None = None
    is_async: bool = False
    context: Any = None
    store: Any = None
    cache: Any = None
    control: RunControl | None = None
    durability: Durability = "sync"
    asks_again: bool = True  # A resumed graph also reruns the tasks that have had no answer.
    before: Collection[str] = ()
    after: Collection[str] = ()
    output_keys: str | Sequence[str] | None = None
    subscription: Subscription | None = None  # This call's own reader.
    subscriptions: tuple[
        Subscription, ...
    ] = ()  # That, and those of the flows around it that want its chunks.
    trace: Trace | None = None
    scope: str = ""
    suffix: str = ""  # What tells it from its task's other calls.
    step_timeout: float | None = None
    max_inline_wait: float | None = (
        None  # Under an engine: the longest delay of a retry to stay for.
    )
    scheduled_at: float | None = None
    is_unattended: bool = False  # A worker has taken it up, and no person.
    persists_stream: bool = False  # The journal keeps its tokens and custom chunks, for a server.

    @classmethod
    def within(
        cls,
        parent: Attempt | None,
        emitter: type[StreamEmitter],
        *configs: Mapping[str, Any] | None,
    ) -> RunOptions:
        """Each of the `configs` overrides those before it, and all override the surroundings'."""
        config = read_config(ambient_config(), None if parent is None else parent.config_to_pass())
        for each in configs:
            if each is not None:
                config = read_config(each, config)
        if "callbacks" in config:
            without_token_handlers(config)
        options = cls(config, emitter, parent)
        if parent is not None:
            outer = parent.flow.options
            options.context, options.store, options.cache = outer.context, outer.store, outer.cache
            options.control, options.durability = outer.control, outer.durability
            options.asks_again, options.max_inline_wait = outer.asks_again, outer.max_inline_wait
            options.scheduled_at, options.is_unattended = outer.scheduled_at, outer.is_unattended
            options.persists_stream = outer.persists_stream
            options.subscriptions = tuple(
                subscription for subscription in outer.subscriptions if subscription.subgraphs
            )
        return options

    def listen(self, subscription: Subscription) -> None:
        self.subscription, self.subscriptions = subscription, (*self.subscriptions, subscription)
