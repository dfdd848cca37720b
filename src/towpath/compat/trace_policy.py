"""Applying a node's `TracePolicy` to what LangChain's callback handlers are told of that node.

Each handler that the policy covers is wrapped, for the node's own run alone. The runs inside that
inherit the handlers themselves.
"""

import inspect
import logging
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from towpath.common.imports import ancestry
from towpath.compat import alias
from towpath.compat.pregel import taps_output

# For each event: the policy's function, and the place of the value among the event's arguments.
_EVENTS = {"on_chain_start": ("process_inputs", 1), "on_chain_end": ("process_outputs", 0)}


def under_policy(handlers: list[Any], policy: Any, task: str) -> list[Any]:
    """Return the handlers for one attempt at a task that has this policy."""
    processed: dict[str, Any] = {}  # All of them share this, so each function is called once.
    lock = threading.Lock()  # LangChain may call the handlers on several threads.

    def arguments_for(event: str, given: tuple[Any, ...]) -> tuple[Any, ...]:
        function, place = _EVENTS[event]
        with lock:
            if event not in processed:
                processed[event] = _process(getattr(policy, function), given[place], task)
        return (*given[:place], processed[event], *given[place + 1 :])

    return [_Covered(it, arguments_for) if _is_covered(it) else it for it in handlers]


def _is_covered(handler: Any) -> bool:
    """Return whether a policy applies to this handler.

    It applies to all, except under the alias. There LangChain's middleware sets policies that are
    meant for tracers, and counts on other handlers getting the real values.
    """
    if not alias.is_in_use():
        return True
    return ("langchain_core", "BaseTracer") in ancestry(handler) and not taps_output(handler)


def _process(function: Callable[[Any], Any] | None, value: Any, task: str) -> Any:
    try:
        return value if function is None else function(value)
    except Exception:
        logging.getLogger("towpath").exception(
            "The trace_policy of task %r has raised, so its trace has the value as it is.", task
        )
        return value


class _Covered:
    """Stands for a handler, and changes the arguments of the two events that carry values."""

    def __init__(self, handler: Any, arguments_for: Callable[..., tuple[Any, ...]]) -> None:
        self.__wrapped__ = handler
        self._arguments_for = arguments_for

    def __getattr__(self, name: str) -> Any:
        member = getattr(self.__wrapped__, name)
        if name not in _EVENTS:
            return member
        return partial(self._atell if inspect.iscoroutinefunction(member) else self._tell, name)

    def _tell(self, event: str, /, *args: Any, **details: Any) -> Any:
        return getattr(self.__wrapped__, event)(*self._arguments_for(event, args), **details)

    async def _atell(self, event: str, /, *args: Any, **details: Any) -> Any:
        return await self._tell(event, *args, **details)
