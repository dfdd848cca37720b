"""What a task may know and do about the run that it is in."""

from collections.abc import Callable
from contextvars import ContextVar

from towpath.execution.attempt import Attempt, current_attempt

ProgressListener = Callable[[str, float, float | None], None]

progress_listener: ContextVar[ProgressListener | None] = ContextVar(
    "towpath_progress", default=None
)


class Runtime:
    """Get it from `get_runtime()`, inside a task."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt

    @property
    def run_id(self) -> str:
        return self._attempt.execution.run_id

    @property
    def task(self) -> str:
        """The task's name as `Run.tasks` has it, such as "fetch[3]" or "etl/clean"."""
        return self._attempt.path

    @property
    def attempt(self) -> int:
        """Counted from 1, crashes included."""
        return self._attempt.task.attempt

    def progress(self, done: float, total: float | None = None) -> None:
        """Move the task's bar in `towpath run`. It is cheap, and is not stored."""
        listener = progress_listener.get()
        if listener is not None:
            listener(self.task, float(done), None if total is None else float(total))


def get_runtime() -> Runtime:
    attempt = current_attempt.get()
    if attempt is None:
        raise RuntimeError(
            "get_runtime() was called outside a task. In a thread that a task starts by itself, "
            "pass the runtime in, or start it through contextvars.copy_context().run."
        )
    return Runtime(attempt)
