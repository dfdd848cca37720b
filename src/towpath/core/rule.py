"""The one part of the machine that differs between kinds of flow."""

from collections.abc import Sequence
from typing import Any, Protocol

from towpath.core.task import TaskState
from towpath.core.values import Stored


class StartRule(Protocol):
    """Decides when tasks start and what they read, by calling the machine's `offer` and `drop`."""

    @property
    def turn(self) -> int | str:
        """What tells a task from earlier ones of its name, in a flow that can loop."""

    def begin(self, input: dict[str, Any], stored: dict[str, Stored] | None) -> None:
        """Offer the first tasks of a new run."""

    def find(self, name: str, item: int | None) -> TaskState:
        """The task that a stored event is about."""

    def replace(self, task: TaskState) -> None:
        """Put a renewed task in the place of the one with its name and item."""

    def recall(self, task: TaskState, stored: Any) -> None:
        """Give a task the result that the journal holds for it."""

    def recover(self, stored: dict[str, Stored], settled: list[TaskState]) -> None:
        """After a replay, offer what is left. `settled` is in the order in which they ended."""

    def loaded(self) -> None:
        """Go on with whatever waited for a `Load`."""

    def unfetched_results(self) -> Sequence[Stored]:
        """Return the values that must be fetched from the journal before `result` is called."""

    def settled(self, task: TaskState) -> None:
        """A task that ran has completed, has failed for good, or has wound down."""

    def begins_step(self, task: TaskState) -> bool:
        """Whether starting this task counts as a step, for a budget."""

    def cancel(self) -> None:
        """Wind every task down, but for those that clean up."""

    def idle(self) -> None:
        """Nothing runs, is ready or waits for a retry: offer more, or pause or end the run."""

    def result(self) -> Any:
        """What the flow returns, once it has succeeded or paused."""
