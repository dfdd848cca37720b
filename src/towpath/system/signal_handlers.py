"""Signal handlers that belong to this process, and that a forked child does not inherit.

`multiprocessing` ends its children with SIGTERM. A child that kept a worker's handler would take
that as a request to stop gracefully, which means nothing to it, and its parent would wait for ever.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

_originals: dict[int, Any] = {}  # The handlers from before the outermost `handling`.
_forking = threading.local()


@contextmanager
def handling(handlers: Mapping[int, Callable[..., object]]) -> Iterator[None]:
    """Install these handlers for a while. Off the main thread, where none can be, do nothing."""
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.getsignal(number) for number in handlers if is_main}
    outermost = {number: it for number, it in before.items() if number not in _originals}
    _originals.update(outermost)
    try:
        for number in before:
            signal.signal(number, handlers[number])
        yield
    finally:
        _install(before)
        for number in outermost:
            _originals.pop(number, None)


def _install(handlers: Mapping[int, Any]) -> None:
    for number, handler in handlers.items():
        # None stands for a handler that was not installed from Python.
        signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _block() -> None:
    # Python forgets a signal that reaches a child before the child has its own handlers.
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [*_originals])


def _unblock() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _restore_in_child() -> None:
    _install(_originals)
    _originals.clear()
    _unblock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_restore_in_child)
