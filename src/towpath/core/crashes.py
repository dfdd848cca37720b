"""How often code may kill its process, and how the code that does so is told from the rest.

A process that dies leaves no word of which code killed it, so everything that was in flight is
charged with the crash. Whatever is charged `CRASH_LIMIT` times in a row is given up. To spare what
merely ran beside the culprit, a task or a run becomes a *suspect* before that, and runs alone.
"""

from towpath.core import book_events, events
from towpath.core.book_events import RunCrashed
from towpath.core.events import Event

CRASH_LIMIT = 5
SUSPECT_CRASHES = 3

_PROGRESS = (
    events.Checkpoint,
    events.RunMigrated,
    events.TaskAsked,
    events.TaskCompleted,
    events.TaskDropped,
    events.TaskFailed,
    book_events.CompensationCompleted,
    book_events.EffectCompleted,
)
_REST = (events.RunEnded, events.RunNeedsAttention, events.RunPaused)


def seconds_alone(crashes: int) -> float:
    """Return how long others wait for a suspect with this many crashes in a row.

    The wait has an end, since the suspect may be slow, or may itself be waiting for the others.
    It is long only before the last attempt, where a crash of another's making would be fatal.
    """
    return 3600.0 if crashes >= CRASH_LIMIT - 1 else 30.0


class CrashCount:
    """A run's crashes in a row, worked out from its last `RunCrashed` and the events since."""

    def __init__(self, last: RunCrashed) -> None:
        self._last = last
        self._has_progressed = False
        self._cut_off: set[tuple[str, str, int | None]] = set()  # Tasks that have yet to end.
        self._is_closing_an_effect = False

    def add(self, scope: str, event: Event) -> None:
        if isinstance(event, events.TaskFailed) and event.seconds is None:  # It was in flight.
            if event.crashes:
                self._cut_off.add((scope, event.name, event.item))
        elif isinstance(event, _REST):
            self._has_progressed, self._cut_off = True, set()
        elif isinstance(event, (*_PROGRESS, events.TaskProgressed)):
            self._has_progressed = True
            if isinstance(event, events.TaskEvent):
                self._cut_off.discard((scope, event.name, event.item))
        elif isinstance(event, book_events.EffectEvent):
            self._is_closing_an_effect = isinstance(event, book_events.CompensationStarted) or (
                isinstance(event, book_events.EffectStarted) and event.is_settling
            )

    @property
    def in_a_row(self) -> int:
        """It is 0 once the run has got past all that the last crash cut off."""
        return 0 if self._has_progressed and not self._cut_off else self._last.in_a_row

    def after_another_crash(self) -> RunCrashed:
        is_charged = self._has_progressed or self._cut_off or self._is_closing_an_effect
        return RunCrashed(self.in_a_row + 1, 1 if is_charged else self._last.unexplained + 1)
