"""Retries within one attempt, such as those that an agent's middleware makes of a tool.

To an attempt, a second call of an effect or a flow is a new call. So a tool that charged a card
and then failed would charge it again. Code that knows of such a retry makes each try within one
`Tries`, and the calls of a later try are then matched with the earlier ones, as in a new attempt.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar


class Tries:
    """The calls that one piece of an attempt's code has made, over all the tries at it."""

    def __init__(self, attempt: object) -> None:
        self.attempt = attempt
        self.count = 0
        self.is_under_way = False
        self._numbers: defaultdict[str, list[int]] = defaultdict(list)
        self._calls = Counter[str]()  # How many of each kind the present try has made.
        self._offers: dict[str, Callable[[], None]] = {}

    @contextmanager
    def next_try(self) -> Iterator[None]:
        """Make the block a try, whose calls may repeat those of the tries before it."""
        self.count += 1
        self.is_under_way = True
        self._calls.clear()
        for offer in reversed(self._offers.values()):
            offer()
        token = _current.set(self)
        try:
            yield
        finally:
            self.is_under_way = False
            with suppress(ValueError):  # It is being closed by the garbage collector.
                _current.reset(token)

    def number_call(self, kind: str, unused: Iterator[int]) -> int:
        """Return the number that this call had in an earlier try, or else the next unused one."""
        numbers, place = self._numbers[kind], self._calls[kind]
        self._calls[kind] += 1
        if place == len(numbers):
            numbers.append(next(unused))
        return numbers[place]

    def note_effect(self, key: str, offer: Callable[[], None]) -> None:
        """Have `offer` called before each later try, to let that try have this key."""
        self._offers.setdefault(key, offer)


_current: ContextVar[Tries | None] = ContextVar("towpath_tries", default=None)


def tries_of(attempt: object) -> Tries | None:
    """Return the `Tries` that the present code runs in, if that belongs to this attempt."""
    tries = _current.get()
    return tries if tries is not None and tries.attempt is attempt else None
