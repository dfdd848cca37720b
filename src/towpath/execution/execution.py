"""One flow being run: its machine, and all that the two drivers do alike."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile
from random import SystemRandom
from typing import TYPE_CHECKING, Any

from towpath.core.errors import RunFailedError, TowpathError
from towpath.core.events import TaskCompleted
from towpath.core.machine import Machine
from towpath.core.plan import Plan
from towpath.core.rule import Setup
from towpath.core.status import RunStatus
from towpath.execution.attempt import Attempt
from towpath.execution.config import DEFAULT_STEP_LIMIT, Config, checkpoint_metadata
from towpath.execution.reports import describe, warn

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from towpath.execution.recorder import Recorder

# Not the shared generator: a retry must not disturb, or depend on, a seed that the user has set.
_chance = SystemRandom().random


class Abandoned(BaseException):
    """Unwinds a nested flow whose task has been cancelled. `except Exception` lets it pass."""


class Execution:
    loop: AbstractEventLoop | None = None  # The async driver's.
    inline: Attempt | None = None  # The last attempt that the driver ran by itself.
    wake: Callable[[], None] | None = None
    is_abandoned = False

    def __init__(
        self,
        plan: Plan,
        config: Config,
        recorder: Recorder | None = None,
        parent: Attempt | None = None,
        run_id: str = "",
    ) -> None:
        self.config = config
        self.recorder = recorder
        self.codec = None if recorder is None else recorder.codec
        self.parent = parent
        self._run_id = run_id
        metadata = None
        if self.codec is not None and (scalars := checkpoint_metadata(config)):
            metadata = self.codec.store(scalars, "the config")
        setup = Setup(
            config.get("max_concurrency", plan.max_concurrency),
            config.get("recursion_limit", DEFAULT_STEP_LIMIT),
            describe,
            warn,
            None if recorder is None else recorder.ledger,
            metadata,
            "" if parent is None else f"{parent.path}/",
        )
        self.machine = Machine(plan, setup)
        if parent is not None:
            parent.on_cancel(self._abandon)

    @property
    def run_id(self) -> str:
        if self.parent is not None:
            return self.parent.execution.run_id
        return self._run_id or str(vars(self).setdefault("_made_id", new_run_id()))

    def commit(self) -> None:
        assert self.recorder is not None
        self.recorder.commit(self.machine, self.parent)

    def halt(self, error: Exception) -> None:
        """Stop the run at its next commit and leave it resumable, since no task is at fault."""
        assert self.recorder is not None
        self.recorder.writer.refuse(error)

    def salvage(self) -> None:
        """The run is being stopped: keep the results that had come in since the last commit."""
        if self.machine.events:
            self.machine.events = [
                *takewhile(lambda e: type(e) is TaskCompleted, self.machine.events)
            ]
            with suppress(TowpathError):
                self.commit()

    def settle(self, attempt: Attempt) -> None:
        """Tell the machine how an attempt ended."""
        attempt.is_over = True
        error = attempt.error
        if error is None:
            self.machine.complete(attempt.task, attempt.result, attempt.stored, attempt.seconds)
            return
        if not isinstance(error, Exception):
            from towpath.execution.loops import own_cancellation

            failed = None if attempt.is_cancelled else own_cancellation(error, self.loop)
            if failed is None:
                raise error  # Such as Ctrl-C: the task has not failed, the run is being stopped.
            error = failed
        nested = attempt.nested_failure
        failure = nested[1] if nested and nested[0] is error else describe(error, attempt.path)
        self.machine.fail(attempt.task, error, failure, attempt.seconds, time.time(), _chance())

    def seconds_to_wake(self) -> float | None:
        wake_at = self.machine.wake_at
        # Waits are short, so that a laptop that slept or a clock that was set is noticed.
        return None if wake_at is None else min(max(wake_at - time.time(), 0.0), 60.0)

    def outcome(self) -> Any:
        """The flow's result, or else the exception that failed it."""
        machine = self.machine
        if machine.status is RunStatus.SUCCEEDED:
            return machine.rule.result()
        assert machine.failure is not None
        error = machine.error or RunFailedError(machine.failure)
        if self.parent is not None:
            self.parent.nested_failure = (error, machine.failure)
        note = f"During task with name {machine.failure.task!r}"
        notes = vars(error).setdefault("__notes__", [])
        if machine.failure.task is not None and note not in notes:
            notes.append(note)
        raise error

    def _abandon(self) -> None:
        self.is_abandoned = True
        if self.inline is not None:
            self.inline.cancel()
        if self.wake is not None:
            self.wake()


def new_run_id() -> str:
    return os.urandom(6).hex()
