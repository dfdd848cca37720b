"""LangGraph's deprecation warnings, which Towpath gives for the same uses.

Their texts begin with LangGraph's words, since programs filter warnings by their beginnings.
"""

from typing import Any

from towpath.core.errors import GraphInterrupt
from towpath.core.state.questions import Interrupt
from towpath.system.diagnostics import warn

Version = tuple[int, int]


class LangGraphDeprecationWarning(DeprecationWarning):
    """The program uses something that LangGraph means to remove."""

    def __init__(
        self, message: str, *args: object, since: Version, expected_removal: Version | None = None
    ) -> None:
        super().__init__(message, *args)
        self.message, self.since = message.rstrip("."), since
        self.expected_removal = expected_removal or (since[0] + 1, 0)

    def __str__(self) -> str:
        since, removal = (".".join(map(str, it)) for it in (self.since, self.expected_removal))
        return f"{self.message}. Deprecated in LangGraph V{since} to be removed in V{removal}."


class _OfOneRelease(LangGraphDeprecationWarning):
    """A warning whose class says which versions it is about."""

    def __init__(self, message: str, *args: object) -> None:
        super().__init__(message, *args, since=self.since, expected_removal=self.expected_removal)


class LangGraphDeprecatedSinceV05(_OfOneRelease):
    since, expected_removal = (0, 5), (2, 0)


class LangGraphDeprecatedSinceV10(_OfOneRelease):
    since, expected_removal = (1, 0), (2, 0)


class LangGraphDeprecatedSinceV11(_OfOneRelease):
    since, expected_removal = (1, 1), (3, 0)


class LangGraphDeprecatedSinceV13(_OfOneRelease):
    since, expected_removal = (1, 3), (1, 4)


def deprecated(message: str, category: type[Warning] = LangGraphDeprecatedSinceV10) -> None:
    """Warn of a deprecated use, from the line of the user's code that has made it."""
    warn(message, category)


class NodeInterrupt(GraphInterrupt):
    """A node raises this to pause. It gets no answer, and runs again when the thread is resumed."""

    def __init__(self, value: Any, id: str | None = None) -> None:
        deprecated("NodeInterrupt is deprecated. Please use `langgraph.types.interrupt` instead.")
        super().__init__([Interrupt(value) if id is None else Interrupt(value, id)])
