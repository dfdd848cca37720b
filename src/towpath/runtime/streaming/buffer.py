"""The chunks of a stream, from when they are emitted until the stream's reader takes them."""

from collections import deque
from collections.abc import Callable
from typing import Any


class StreamBuffer:
    """What a driver needs of a stream: an instrument fills it, and the driver yields from it.

    The driver stops after any commit at which there are chunks, so a run goes only as far as its
    stream is read.
    """

    def __init__(self, is_live: bool) -> None:
        self.chunks: deque[Any] = deque()
        self.is_live = is_live
        """Whether chunks may come while a task runs, so that the driver must stay free for them."""
        self.is_held = False
        """Whether the driver is to go on for now, though there are chunks."""
        self.wake: Callable[[], None] = lambda: None
        """Wakes the driver. Any thread that has added a chunk calls it."""
