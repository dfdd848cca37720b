"""One reader's end of a stream: the modes that it wants, and the chunks that wait for it."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

from towpath.common.text import did_you_mean
from towpath.core.errors import InvalidInputError
from towpath.core.state.questions import INTERRUPT, Interrupt
from towpath.system.diagnostics import warn

StreamMode = Literal["values", "updates", "checkpoints", "tasks", "debug", "messages", "custom"]
StreamModes = StreamMode | Sequence[StreamMode]
Namespace = tuple[str, ...]


class Subscription:
    """`put` may be called from any thread."""

    def __init__(
        self,
        modes: StreamModes,
        printed: StreamModes = (),
        subgraphs: bool = False,
        version: str = "v1",
    ) -> None:
        check_version(version)
        self.subgraphs = subgraphs
        self.is_held = False
        self.holds_at_questions = False
        """A graph's reader often leaves at a question, so it hears of one once the step rests."""
        self.chunks: deque[Any] = deque()
        self.wake: Callable[[], None] = lambda: None
        self.as_object: Callable[[Any], Any] = lambda values: values
        self.seen_messages: set[str] = set()
        self.names_modes = not isinstance(modes, str)
        self._yielded, self._printed = _as_set(modes), _as_set(printed)
        self._version = version
        self.modes = self._yielded | self._printed
        for mode in self.modes.difference(get_args(StreamMode)):
            warn(f"There is no stream mode {mode!r}.{did_you_mean(mode, get_args(StreamMode))}")

    @property
    def is_live(self) -> bool:
        """Chunks may come while a task runs, so the driver must be free to hand them over."""
        return self.subgraphs or not self._yielded.isdisjoint({"custom", "messages"})

    def put(
        self, ns: Namespace, mode: str, data: Any, interrupts: Sequence[Interrupt] = ()
    ) -> None:
        if interrupts and self._version == "v1":
            data = (data if isinstance(data, dict) else {}) | {INTERRUPT: tuple(interrupts)}
        if mode in self._printed:
            source = f" \x1b[1m[graph={ns}]\x1b[0m" if ns else ""
            print(f"\x1b[1m[{mode}]\x1b[0m{source} {data!r}")
        if mode in self._yielded:
            self.chunks.append(self._chunk(ns, mode, data, interrupts))
            self.wake()

    def _chunk(self, ns: Namespace, mode: str, data: Any, interrupts: Sequence[Interrupt]) -> Any:
        if self._version == "v2":
            part = {"type": mode, "ns": ns, "data": data}
            if mode == "values":
                part |= {"data": data if ns else self.as_object(data), "interrupts": (*interrupts,)}
            return part
        if self.subgraphs:
            return (ns, mode, data) if self.names_modes else (ns, data)
        return (mode, data) if self.names_modes else data


class MessagesSubscription(Subscription):
    """Hands a nested flow's messages to a reader who has not asked for subgraphs."""

    def __init__(self, reader: Subscription, ns: Namespace) -> None:
        super().__init__("messages")
        self.seen_messages = reader.seen_messages
        self._reader = reader
        self._ns = ns

    def put(
        self, ns: Namespace, mode: str, data: Any, interrupts: Sequence[Interrupt] = ()
    ) -> None:
        if mode == "messages":
            self._reader.put(self._ns, mode, data)


def check_version(version: str) -> None:
    if version not in ("v1", "v2"):
        raise InvalidInputError(f'version={version!r} is not supported. Use "v1" or "v2".')


def _as_set(modes: StreamModes) -> frozenset[str]:
    return frozenset([modes] if isinstance(modes, str) else modes)
