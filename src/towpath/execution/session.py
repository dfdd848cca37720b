"""How a call gets its execution: with no journal, or inside another flow's task."""

from collections.abc import Iterator
from hashlib import blake2b
from itertools import repeat
from typing import Any

from towpath.core.errors import IncompatibleFlowError, JournalError, SerializationError
from towpath.core.failure import FailureKind
from towpath.core.plan import Plan
from towpath.core.step_plan import StepPlan
from towpath.core.values import Stored
from towpath.execution.attempt import Attempt
from towpath.execution.config import Config
from towpath.execution.execution import Execution
from towpath.journal.codec.encoding import Codec


class Session:
    """A call that records nothing, and the base of those that do."""

    blocks = False
    """Whether `open`, `close` and commits wait for I/O."""

    def __init__(
        self, plan: Plan, input: dict[str, Any], config: Config, parent: Attempt | None = None
    ) -> None:
        self._plan = plan
        self._input = input
        self._config = config
        self._parent = parent

    def open(self) -> Execution | None:
        """None means that the thread is busy: pause, and ask again."""
        execution = Execution(self._plan, self._config, parent=self._parent)
        execution.machine.begin(self._input)
        return execution

    def is_done_with(self, execution: Execution) -> bool:
        """If not, the driver opens the session again."""
        return True

    def close(self, error: BaseException | None) -> None:
        """Called once, however the call ends."""


class NestedSession(Session):
    """A flow inside a recorded task. When that task runs again, the flow carries on."""

    def __init__(
        self, plan: Plan, input: dict[str, Any], config: Config, parent: Attempt, is_called: bool
    ) -> None:
        super().__init__(plan, input, config, parent)
        outer = parent.execution.recorder
        assert outer is not None
        self.blocks = outer.reader.journal.is_durable
        self._stored = store_input(outer.codec, input, f" of {plan.name!r}")
        # A task's own code may call a DAG with another input when it runs again, or from several
        # threads in any order, so there the input is part of which call this is.
        kind = _digest(plan, self._stored) if is_called and not isinstance(plan, StepPlan) else ""
        self._recorder = outer.nested(parent.task, f"{kind}{parent.number_call(kind) or ''}")

    def open(self) -> Execution:
        recorder = self._recorder
        execution = Execution(self._plan, self._config, recorder, self._parent)
        try:
            started = recorder.started()
            if started is None:
                recorder.begin(execution.machine, self._input, self._stored, {})
            else:
                started = started._replace(input=self._stored)
                recorder.carry_on(execution.machine, started, retry=True)
        except (JournalError, IncompatibleFlowError, SerializationError) as error:
            execution.halt(error)
            raise
        return execution

    def is_done_with(self, execution: Execution) -> bool:
        """The task around it may catch the exception, and one from before a crash is only text."""
        failure = execution.machine.failure
        return (
            not failure
            or failure.kind is not FailureKind.ERROR
            or execution.machine.error is not None
        )


def pauses() -> Iterator[float]:
    """Seconds to wait between looks at a busy thread."""
    yield from (0.002, 0.005, 0.01, 0.02)
    yield from repeat(0.05)


def store_input(codec: Codec, input: dict[str, Any], whose: str = "") -> dict[str, Stored]:
    return {key: codec.store(value, f"the input {key!r}{whose}") for key, value in input.items()}


def _digest(plan: Plan, input: dict[str, Stored]) -> str:
    digest = blake2b(plan.name.encode(), digest_size=8)
    for key in sorted(input):
        digest.update(key.encode() + b"\0" + input[key].data)
    return digest.hexdigest()
