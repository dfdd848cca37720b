"""How a start rule reports its progress to streams and the like, which do not affect the run."""

from collections.abc import Collection

from towpath.core.events import StoredCheckpoint
from towpath.core.task import TaskState


class Watcher:
    """The hooks that a start rule calls while it decides, and so before anything is committed.

    Each does nothing. The runtime's `Instrument` adds the hooks for all that is outside the core.
    """

    def step_ended(
        self, written: Collection[str] | None, checkpoint: StoredCheckpoint | None
    ) -> None:
        """A graph's state and next tasks are known.

        `written` has the keys that the step wrote, and is None if the step ended before a resume.
        """

    def step_starting(self) -> None:
        """The tasks of a graph's next step are about to start."""

    def breakpoint_reached(self) -> None:
        """A graph has come to a node that has a breakpoint before or after it."""

    def task_ended(self, task: TaskState) -> None:
        """A DAG's task, or the last item of a `for_each` task, has run and will not run again."""
