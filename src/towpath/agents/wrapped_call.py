"""A tool's call under a wrapper, such as middleware, which may retry it or catch its errors."""

from collections.abc import Mapping
from typing import Any

from towpath.agents.tool_calls import has_effect_standing, is_fatal, is_for_the_model
from towpath.core.errors import GraphBubbleUp
from towpath.core.values import are_equal, copy_containers
from towpath.runtime.drivers.maybe_async import MaybeAsync
from towpath.runtime.tasks.attempt import Attempt
from towpath.runtime.tasks.tries import Tries


class WrappedCall:
    """Keeps a wrapper's retry from repeating finished work, and the model from hearing too much.

    A retry is the same tool with the same arguments. After a success it counts as one only if an
    effect has happened, since a wrapper may also call a tool again to have a second opinion.
    """

    def __init__(self, attempt: Attempt | None) -> None:
        self._attempt = attempt
        self._made: list[tuple[object, Tries]] = []
        self._failed: set[Tries] = set()
        self._errors: list[Exception] = []

    def make(self, call: Mapping[str, Any], steps: MaybeAsync[Any]) -> MaybeAsync[Any]:
        """Run the tool, unless it has already failed in a way that no retry may follow."""
        if self._errors and is_fatal(type(last := self._errors[-1]).__name__, last):
            raise last
        tries = self._tries_at((call["name"], copy_containers(call["args"])))
        self._failed.add(tries)
        try:
            with tries.next_try():
                reply = yield from steps
        except GraphBubbleUp:
            raise
        except Exception as error:
            self._errors.append(error)
            raise
        if getattr(reply, "status", None) != "error":
            self._failed.discard(tries)
        return reply

    def _tries_at(self, asked: object) -> Tries:
        """Return the earlier tries that this call is a retry of, or else new ones."""
        attempt = self._attempt
        for earlier, tries in reversed(self._made):
            if not tries.is_under_way and are_equal(earlier, asked):
                if tries in self._failed or (attempt and has_effect_standing(attempt)):
                    return tries
                break
        self._made.append((asked, tries := Tries(attempt)))
        return tries

    def raise_if_swallowed(self) -> None:
        """Raise the tool's last error, if it is one that must fail the task."""
        for error in self._errors[-1:]:
            if not is_for_the_model(type(error).__name__, error, self._attempt):
                raise error
