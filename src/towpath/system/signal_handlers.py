"""Signal handlers that belong to this process, and that a forked child does not inherit.

`multiprocessing` ends its children with SIGTERM. A child that kept a worker's handler would take
that as a request to stop gracefully, which means nothing to it, and its parent would wait for ever.
"""

import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from towpath.system.process import process


class _OriginalHandlers:
    """The handlers from before the outermost `handling`, which a forked child gets back."""

    def __init__(self) -> None:
        self.by_signal: dict[int, Any] = {}
        self._mask: set[int] = set()

    def before_fork(self) -> None:
        # Python forgets a signal that reaches a child before the child has its own handlers.
        self._mask = {*signal.pthread_sigmask(signal.SIG_BLOCK, [*self.by_signal])}

    def after_fork(self, is_child: bool) -> None:
        if is_child:
            _install(self.by_signal)
            self.by_signal.clear()
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)


_originals = _OriginalHandlers()
process.signal_handlers.add(_originals)


@contextmanager
def handling(handlers: Mapping[int, Callable[..., object]]) -> Iterator[None]:
    """Install these handlers for a while. Off the main thread, where none can be, do nothing."""
    is_main = threading.current_thread() is threading.main_thread()
    originals = _originals.by_signal
    before = {number: signal.getsignal(number) for number in handlers if is_main}
    outermost = {number: it for number, it in before.items() if number not in originals}
    originals.update(outermost)
    try:
        for number in before:
            signal.signal(number, handlers[number])
        yield
    finally:
        _install(before)
        for number in outermost:
            originals.pop(number, None)


def _install(handlers: Mapping[int, Any]) -> None:
    for number, handler in handlers.items():
        # None stands for a handler that was not installed from Python.
        signal.signal(number, signal.SIG_DFL if handler is None else handler)
