"""The one part of the machine that differs between kinds of flow, and what it is lent."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from towpath.core.events import Place
from towpath.core.failure import Failure
from towpath.core.task import TaskState
from towpath.core.values import Stored


class Ledger(Protocol):
    """Turns a state into the changes that a checkpoint stores. It does no I/O."""

    def changes(
        self, state: Mapping[str, Any], keys: Iterable[str], tasks: int
    ) -> tuple[bool, dict[str, tuple[str, Stored]]]:
        """Whether it is a whole snapshot, and the changes since the last call."""

    def differences(
        self, state: Mapping[str, Any], keys: Iterable[str]
    ) -> dict[str, tuple[str, Stored]]:
        """The changes since the last call, never as a snapshot."""

    def strays(self, state: Mapping[str, Any]) -> list[str]:
        """The keys whose values have been changed in place since they were last stored."""


class Setup(NamedTuple):
    """What a machine needs from its caller. Without a `ledger` it records nothing."""

    max_concurrency: int
    step_limit: int
    describe: Callable[[Exception, str | None], Failure]
    warn: Callable[[str], None]
    ledger: Ledger | None = None
    metadata: Stored | None = None
    prefix: str = ""  # In a nested flow: the path of the task that holds it, and a slash.
    before: Collection[str] = ()  # Breakpoints.
    after: Collection[str] = ()
    is_draining: Callable[[], bool] | None = None
    within: Sequence[Place] = ()  # These two are for its checkpoints to carry.
    is_transient: bool = False
    is_free: Callable[[TaskState], bool] | None = None  # Which of a step's tasks take no slot.


class Rule(Protocol):
    """Decides when tasks start and what they read, by calling the machine's `offer` and `drop`."""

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

    def settled(self, task: TaskState) -> None:
        """A task that ran has completed, or has failed for good."""

    def idle(self) -> None:
        """Nothing runs, is ready or waits for a retry: offer more, or pause or end the run."""

    def result(self) -> Any:
        """What the flow returns, once it has succeeded or paused."""
