"""Which default key a call of an effect gets: that of the same call made before, or a new one."""

import os
import re
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from typing import Any

from towpath.core.book import VOID, Book
from towpath.core.book_events import EffectStarted
from towpath.core.errors import ContractError
from towpath.core.values import Stored, are_equal
from towpath.execution.attempt import Attempt
from towpath.execution.declarations import Match


class EarlierCalls:
    """One effect's, at one site, that the present attempt may yet make again."""

    def __init__(self, book: Book, intent: EffectStarted) -> None:
        self._book = book
        self._by_look: dict[object, deque[str]] = {}
        self._standing: dict[str, None] = {}  # Of earlier attempts at the same code.
        for record in book.calls_at(intent.site, intent.name):
            self.offer(record.intent)
            if record.status not in VOID and record.intent.role == intent.role:
                self._standing[record.key] = None

    @classmethod
    def of(cls, attempt: Attempt, intent: EffectStarted) -> "EarlierCalls":
        """Call this, and its methods, with the clerk's lock."""
        by_place: dict[object, EarlierCalls] = vars(attempt).setdefault("_earlier_calls", {})
        if (place := (*intent.site, intent.name)) not in by_place:
            by_place[place] = cls(attempt.execution.clerk.book, intent)
        return by_place[place]

    def offer(self, intent: EffectStarted) -> None:
        self._by_look.setdefault(_look(intent.arguments), deque()).append(intent.key)

    def key_for(self, intent: EffectStarted, match: Callable[[EffectStarted], Match]) -> str:
        """`match` says whether an earlier call was this effect's, or a namesake's."""

        def may_be_own(key: str) -> bool:
            record = self._book.effects[key]
            if (found := match(record.intent)) is Match.UNSURE and record.status in VOID:
                return record.intent.fingerprint == intent.fingerprint  # A new key does no harm.
            return found is not Match.OTHER

        alike = self._by_look.get(_look(intent.arguments), ())
        for key in filter(may_be_own, chain(alike, self._standing)):
            earlier = self._book.effects[key].intent.arguments
            if are_equal(earlier, intent.arguments):
                self._standing.pop(key, None)
                with suppress(KeyError, ValueError):  # A value may have changed its look.
                    self._by_look[_look(earlier)].remove(key)
                return key
        if any(map(may_be_own, self._standing)):
            raise ContractError(
                f"Task {intent.task!r} has run again, and calls the effect {intent.name!r} with "
                "other arguments than before, so it cannot be told whether this is the same call. "
                "Work out what varies, such as a time or an id, inside the effect or in an earlier "
                "task, or give the effect a key."
            )
        return f"{re.sub('[^A-Za-z0-9_]', '', intent.name)[:24]}-{os.urandom(12).hex()}"


def _look(arguments: Any) -> object:
    """Equal arguments mostly look alike, which saves comparing each call with all the others."""
    return arguments.data if isinstance(arguments, Stored) else repr(arguments)
