"""A call that owns a thread of the journal: it begins a run there, or carries one on."""

import time
from collections.abc import Mapping
from typing import Any

from towpath.core.errors import EmptyInputError, RunConflictError, ThreadBusyError
from towpath.core.events import RunEnded, RunStarted
from towpath.core.names import listing
from towpath.core.plan import Plan
from towpath.core.status import ENDED, RunStatus
from towpath.core.values import Stored
from towpath.execution.config import Config, read_config, storable_part
from towpath.execution.execution import Execution, new_run_id
from towpath.execution.recorder import Recorder
from towpath.execution.reports import warn
from towpath.execution.session import Session, store_input
from towpath.journal import owners
from towpath.journal.base import ROOT, Lease, RunRow
from towpath.journal.codec.decoding import decode_exactly
from towpath.journal.codec.encoding import Codec
from towpath.journal.leases import Keeper
from towpath.journal.reader import ThreadReader
from towpath.journal.writer import ThreadWriter

THREAD_WAIT_SECONDS = 60.0


class ThreadSession(Session):
    """With no `input` it carries on `run_id`, or else the thread's last run, even a failed one."""

    def __init__(
        self,
        plan: Plan,
        input: dict[str, Any] | None,
        config: Config,
        keeper: Keeper,
        thread: str,
        run_id: str | None = None,
        origin: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(plan, input or {}, config)
        config["configurable"].setdefault("thread_id", thread)
        self.blocks = keeper.journal.is_durable
        self._keeper = keeper
        self._journal = keeper.journal
        self._reader = ThreadReader(keeper.journal, thread, decode_exactly)
        self._run_id = run_id
        self._origin = origin
        self._codec = Codec(plan.limits, portable=keeper.journal.is_durable)
        self._stored = None if input is None else store_input(self._codec, input)
        self._deadline = time.monotonic() + THREAD_WAIT_SECONDS
        self._lease: Lease | None = None
        self._writer: ThreadWriter | None = None

    def existing_run(self) -> RunRow | None:
        """The run that has this id. It raises if that run is not the one being asked for."""
        runs = self._journal.runs(id=self._run_id) if self._run_id else []
        if runs and self._stored is not None:
            self._check_same(runs[0], self._stored)
        return runs[0] if runs else None

    def open(self) -> Execution | None:
        self._lease = self._keeper.acquire(self._reader.thread)
        if self._lease is None:
            self._check_patience()
            return None
        writer = ThreadWriter(self._journal, self._lease)
        recorder = Recorder(writer, self._reader, self._codec, ROOT)
        latest = self._latest_run()
        run = latest if self._run_id is None and self._stored is None else self.existing_run()
        if run is not None:
            execution = self._carry_on(recorder, run)
        elif self._stored is not None:
            execution = self._begin(recorder, self._stored, latest)
        else:
            raise EmptyInputError(
                f"Received no input for __start__, and thread {self._reader.thread!r} has no run "
                "to carry on. Pass a dict, or check the thread_id."
            )
        self._writer = writer
        return execution

    def close(self, error: BaseException | None) -> None:
        if self._lease is None:
            return
        try:
            if error is not None and self._writer is not None:
                self._writer.let_go(type(error).__name__)
        finally:
            self._keeper.release(self._lease)

    def _begin(
        self, recorder: Recorder, stored: dict[str, Stored], latest: RunRow | None
    ) -> Execution:
        if latest is not None and latest.status not in ENDED:
            warn(
                f"Thread {latest.thread!r} had an unfinished run, {latest.id!r}, and new input "
                "has cancelled it. To finish a run first, call invoke(None, config) or resume()."
            )
            recorder.writer.run = latest
            recorder.writer.stage(ROOT, [RunEnded(RunStatus.CANCELLED, None, [])])
        run_id = self._run_id or new_run_id()
        settings = {"config": storable_part(self._config), "origin": self._origin}
        execution = Execution(self._plan, self._config, recorder, run_id=run_id)
        kept = {name: setting for name, setting in settings.items() if setting}
        recorder.begin(execution.machine, self._input, stored, kept, run_id)
        return execution

    def _carry_on(self, recorder: Recorder, run: RunRow) -> Execution:
        started = self._reader.start_of(run)
        config = self._config
        if self._run_id is not None:
            config = read_config(config, started.settings.load().get("config"))
        recorder.writer.run = run
        execution = Execution(self._plan, config, recorder, run_id=run.id)
        span = self._reader.span_of(run)
        recorder.carry_on(execution.machine, started, span, retry=self._run_id is None)
        return execution

    def _latest_run(self) -> RunRow | None:
        runs = self._journal.runs(thread=self._reader.thread, limit=1)
        return runs[0] if runs else None

    def _check_patience(self) -> None:
        """Waiting for the very run that was asked for is not a fault, however long it takes."""
        if time.monotonic() < self._deadline:
            return
        latest, holder = self._latest_run(), self._journal.holder(self._reader.thread)
        if holder is not None and (latest is None or latest.id != self._run_id):
            raise ThreadBusyError(
                f"Thread {self._reader.thread!r} has been held by {owners.describe(holder.owner)} "
                f"for over {THREAD_WAIT_SECONDS:.0f} s. Try again later, or use another thread."
            )

    def _check_same(self, run: RunRow, stored: dict[str, Stored]) -> None:
        if run.flow != self._plan.name:
            difference = f"of the flow {run.flow!r}"
        elif run.thread != self._reader.thread:
            difference = f"on the thread {run.thread!r}"
        elif keys := _differing_keys(self._reader.start_of(run), stored):
            difference = f"with another input (it differs in {listing(keys)})"
        else:
            return
        raise RunConflictError(
            f"There already is a run {run.id!r} {difference}. Use a new id, or resume that run."
        )


def _differing_keys(started: RunStarted, stored: dict[str, Stored]) -> list[str]:
    old = started.input
    return [
        k for k in old | stored if k not in old or k not in stored or _differ(old[k], stored[k])
    ]


def _differ(old: Stored, new: Stored) -> bool:
    if old.data == new.data:
        return False
    try:  # Equal values have other bytes where a dict or a set is in another order.
        before, now = old.load(), new.load()
        return type(before) is not type(now) or bool(before != now)
    except (TypeError, ValueError):  # An array or a frame has no single truth value.
        return True
