"""The one part of the machine that differs between kinds of flow, and what it is lent."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from towpath.core.events import CheckpointRef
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


class Host:
    """What a machine asks about the world around it. These answers are for one that is alone."""

    def now(self) -> float:
        return 0.0

    def waits_for(self, task: TaskState, at: float) -> bool:
        """Whether the driver stays for this timer. If it stays for none, the flow pauses."""
        return True

    def take_slot(self, task: TaskState) -> bool:
        """In the task's pool."""
        return True

    def is_held_back(self, task: TaskState) -> bool:
        """Whether the task must wait for a suspect, which is running alone."""
        return False

    def depth_inside(self, task: TaskState) -> int:
        """How deeply the flows that the task has called are nested, or 0 if it has called none."""
        return 0

    def commit(self) -> None:
        """Store the machine's events now, before the code that its rule may call next."""

    def is_in_doubt(self, task: TaskState) -> bool:
        """Whether an effect of the task waits for a person."""
        return False

    def keep(self, error: Exception) -> Stored | None:
        """The exception as the journal holds it, if it can."""
        return None

    def wake_answered(self) -> bool:
        """After `seal`: wake the tasks whose answers have just come. If any, it is unsealed."""
        return False

    def seal(self) -> bool:
        """The run is about to rest, so take no more cancels. Gives whether one has been taken."""
        return False


class MachineConfig(NamedTuple):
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
    within: Sequence[CheckpointRef] = ()  # These two are for its checkpoints to carry.
    is_transient: bool = False
    is_free: Callable[[TaskState], bool] | None = None  # Which of a step's tasks take no slot.
    host: Host = Host()
    rank: Callable[[], Mapping[str, float]] | None = None  # If a DAG's tasks may have to queue.


class StartRule(Protocol):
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
        """A task that ran has completed, has failed for good, or has wound down."""

    def begins_step(self, task: TaskState) -> bool:
        """Whether starting this task counts as a step, for a budget."""

    def cancel(self) -> None:
        """Wind every task down, but for those that clean up."""

    def idle(self) -> None:
        """Nothing runs, is ready or waits for a retry: offer more, or pause or end the run."""

    def result(self) -> Any:
        """What the flow returns, once it has succeeded or paused."""
