"""A call that owns a thread of the journal: it begins a run there, or carries one on."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from towpath.common.text import listing
from towpath.core.errors import (
    EmptyInputError,
    InvalidInputError,
    RunConflictError,
    SerializationError,
    ThreadBusyError,
)
from towpath.core.events import RunEnded, RunStarted, RunStopped
from towpath.core.plan import ConvertedInput, Plan
from towpath.core.state.effects import EffectState
from towpath.core.state.questions import Questions
from towpath.core.status import AT_REST, ENDED, RunStatus
from towpath.core.values import Stored, are_equal
from towpath.journal.codec.decoding import decode_exactly
from towpath.journal.codec.encoding import Codec
from towpath.journal.leases import LeaseManager, describe_owner
from towpath.journal.log.effects import read_effect_state
from towpath.journal.log.reader import ThreadReader
from towpath.journal.log.writer import ThreadWriter
from towpath.journal.protocols import ROOT, Journal, Lease, RunRow
from towpath.journal.state.history import History
from towpath.runtime.context import FlowContext, RunContext, new_run_id
from towpath.runtime.crashes.counting import record_crash
from towpath.runtime.inputs.conversion import GIVEN, input_digest, input_to_resume
from towpath.runtime.opening import resuming
from towpath.runtime.opening.paused_runs import PausedRun, PausedRuns
from towpath.runtime.opening.session import Session, present_caller, store_input
from towpath.runtime.options import RunOptions
from towpath.runtime.recording import Recorder
from towpath.runtime.signals import on_lease_poll
from towpath.runtime.streaming.persist import persist_stream
from towpath.runtime.tasks.attempt import Attempt, current_attempt
from towpath.runtime.tasks.outcome import Suspended
from towpath.system.diagnostics import warn
from towpath.system.scheduler import scheduler

THREAD_WAIT_SECONDS = 60.0
_STREAM_CLOSED = "its stream was closed"
_STOP_REASONS: dict[type, str] = {GeneratorExit: _STREAM_CLOSED, Suspended: "HandedBack"}
"""What is stored for a run that an exception has stopped, if not the name of its public class."""


class ThreadSession(Session):
    """With no `input` it carries on `run_id`, or else the thread's last run, even a failed one."""

    is_recorded = True
    paused_runs: PausedRuns | None = None
    _resumed: tuple[FlowContext, RunStarted] | None = None

    def __init__(
        self,
        plan: Plan,
        input: dict[str, Any] | None,
        options: RunOptions,
        leases: LeaseManager,
        thread: str,
        run_id: str | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(plan, input or {}, options)
        options.asks_again = run_id is None
        self.blocks = leases.journal.is_durable
        self._leases = leases
        self._journal = leases.journal
        self._reader = ThreadReader(leases.journal, thread, decode_exactly)
        self._run_id = run_id
        self._settings = settings or {}
        self._codec = Codec(plan.limits, portable=leases.journal.is_durable)
        self._stored = None if input is None else store_input(self._codec, plan, input)
        if isinstance(input, ConvertedInput):
            given = input_digest(self._codec, plan, input, self._stored or {})
            self._settings = {**self._settings, GIVEN: given}
        self._deadline = scheduler().monotonic() + THREAD_WAIT_SECONDS
        self._caller = present_caller()
        self._calling_task = current_attempt.get()
        self._lease: Lease | None = None
        self._recorder: Recorder | None = None

    def existing_run(self) -> RunRow | None:
        """The run that has this id. It raises if that run is not the one being asked for."""
        runs = self._journal.runs.find(id=self._run_id) if self._run_id else []
        if runs and self._stored is not None:
            self._check_same(runs[0], self._stored)
        return runs[0] if runs else None

    def open(self) -> FlowContext | None:
        self._lease = self._leases.acquire(self._reader.thread, self._caller)
        if self._lease is None:
            self._check_patience()
            return None
        writer = ThreadWriter(self._journal, self._lease)
        recorder = Recorder(writer, self._reader, self._codec, ROOT, self.plan)
        if self.plan.conversations:
            cache = self._leases.state_cache
            recorder.warm = cache.take(self._reader.thread, writer.checksum or b"")
        is_new = writer.checksum is None and self._stored is not None
        flow = self._start(recorder, None if is_new else self._latest_run())
        self._recorder = recorder
        self._leases.listen(self._lease, partial(on_lease_poll, flow.run))
        return flow

    def parked(self, reader: object, flow: FlowContext) -> AbstractContextManager[None]:
        if self._lease is None:
            return nullcontext()

        def give_way() -> None:
            flow.abandon()
            if self._recorder is not None:
                self._recorder.writer.record_stop(_STREAM_CLOSED)

        return self._leases.preemptible(self._lease, reader, give_way)

    @property
    def holds_thread(self) -> bool:
        return self._lease is not None

    def close(self, error: BaseException | None) -> None:
        lease, self._lease = self._lease, None
        if lease is None:
            return
        try:
            if error is not None and self._recorder is not None:
                self._recorder.writer.record_stop(
                    _STOP_REASONS.get(type(error), type(error).__name__)
                )
            elif self._recorder is not None:
                self._keep_warm(self._recorder)
        finally:
            self._leases.release(lease)

    def _keep_warm(self, recorder: Recorder) -> None:
        """Only after a run that went well is the encoder sure to say what the journal does."""
        run, head = recorder.writer.run, recorder.writer.head
        if run and head and self._resumed and self.paused_runs is not None:
            self.paused_runs.keep(run, PausedRun(*self._resumed, head))
        went_well = run is not None and run.status in (RunStatus.SUCCEEDED, RunStatus.WAITING)
        if went_well and head and recorder.has_checkpointed and self.plan.conversations:
            keys = self.plan.conversations
            self._leases.state_cache.keep(
                self._reader.thread, head.checksum, recorder.encoder, keys
            )

    def _start(self, recorder: Recorder, latest: RunRow | None) -> FlowContext:
        run = latest if self._run_id is None and self._stored is None else self.existing_run()
        if run is not None:
            return self._carry_on(recorder, run)
        if self._stored is None:
            raise EmptyInputError(
                f"Received no input for __start__, and thread {self._reader.thread!r} has no run "
                "to carry on. Pass a dict, or check the thread_id."
            )
        flow = self._new_run(recorder, latest)
        self._warn_of_dropping(latest)
        if latest is not None:
            resuming.restore(flow, History(self._reader, ROOT))
        plan = self.plan
        recorder.encoder.trust(plan.only_writes(self._input))
        flow.machine.begin(self._input, self._stored)
        return flow

    def _carry_on(self, recorder: Recorder, run: RunRow) -> FlowContext:
        assert self._lease is not None
        is_given_up = False
        was_going = run.status not in (*ENDED, RunStatus.NEEDS_ATTENTION)
        if was_going and self._leases.follows_a_crash(self._lease):
            is_given_up = record_crash(recorder.writer, self._reader, run)
            run = recorder.writer.run or run
        if (flow := self._unpaused(recorder, run)) is not None:
            return flow
        flow = self._replayed(recorder, run, may_retry=not is_given_up)
        if not flow.machine.ended and not (is_given_up and run.status in AT_REST):
            self._resumed = flow, self._reader.start_of(run)
            resuming.reopen(flow)
            self._go_on(recorder, *self._resumed)
        return flow

    def _unpaused(self, recorder: Recorder, run: RunRow) -> FlowContext | None:
        """Go on with the machine that the run paused with in this process, if it is still good."""
        paused = None if self.paused_runs is None else self.paused_runs.take(run, self.plan)
        if paused is None or (answers := paused.answers_since(self._reader)) is None:
            return None
        if paused.flow.wants_details or any(it.wants_details for it in self.options.instruments):
            return None  # An instrument would have to be told of all that came before.
        self._use_settings(paused.started)
        recorder.writer.run = run
        earlier = paused.flow
        context = RunContext(self.plan, recorder, run.id, earlier.run.effects)
        flow = FlowContext(context, self.plan, self.options, recorder, earlier.machine)
        context.answers.take_over(earlier.run.answers)
        self._resumed = flow, paused.started
        resuming.reopen(flow)
        flow.run.answers.note_answers(answers)
        flow.wake_answered()
        return flow

    def _go_on(self, recorder: Recorder, flow: FlowContext, started: RunStarted) -> None:
        try:
            input = input_to_resume(self._codec, self.plan, started)
        except (InvalidInputError, SerializationError) as error:
            misfit = InvalidInputError(f"{error} Fork again with another value.")
            flow.machine.termination.fail(misfit)
        else:
            resuming.go_on(flow, input)

    def _root_flow(
        self, recorder: Recorder, run_id: str = "", effects: EffectState | None = None
    ) -> FlowContext:
        run = RunContext(self.plan, recorder, run_id, effects)
        return FlowContext(run, self.plan, self.options, recorder)

    def _new_run(self, recorder: Recorder, latest: RunRow | None) -> FlowContext:
        if latest is not None and latest.status not in ENDED:
            self._check_no_loose_ends(latest)
            recorder.writer.run = latest
            recorder.writer.stage(ROOT, [RunEnded(RunStatus.CANCELLED, None, [])])
        run_id = self._run_id or new_run_id()
        settings = {"config": self.options.stored_config, **self._settings}
        flow = self._root_flow(recorder, run_id)
        kept = {name: setting for name, setting in settings.items() if setting}
        recorder.announce(flow.machine, self._stored or {}, kept, run_id)
        return flow

    def _replayed(self, recorder: Recorder, run: RunRow, may_retry: bool = True) -> FlowContext:
        started = self._reader.start_of(run)
        if self._run_id is not None:
            self._use_settings(started)
        recorder.writer.run = run
        flow = self._root_flow(recorder, run.id, read_effect_state(self._reader, run.id))
        span = self._reader.span_of(run)
        events = resuming.replay(flow, started, span, retry=may_retry and self._run_id is None)
        flow.run.answers.questions = Questions(events)
        return flow

    def _use_settings(self, started: RunStarted) -> None:
        settings = started.settings.load()
        self.options.restore_config(self.options, settings.get("config"))
        self.options.scheduled_at = settings.get("scheduled_at")
        if settings.get("is_relayed"):
            persist_stream(self.options)

    def _check_no_loose_ends(self, run: RunRow) -> None:
        loose = read_effect_state(self._reader, run.id).unresolved(is_undoing=True)
        if loose or run.status is RunStatus.COMPENSATING:
            raise RunConflictError(
                f"Thread {run.thread!r} has an unfinished run, {run.id!r}, whose effects would be "
                f"left as they are: {listing(dict.fromkeys(it.intent.name for it in loose))}. "
                "Finish that run first, or cancel and resume it so that they are undone."
            )

    def _warn_of_dropping(self, latest: RunRow | None) -> None:
        """A caller knows that a run waits, or that it has closed its stream, but not of a crash."""
        has_failed = latest is not None and latest.status in (RunStatus.FAILED, RunStatus.CANCELLED)
        if (
            latest
            and has_failed
            and (undone := read_effect_state(self._reader, latest.id).undone())
        ):
            warn(
                f"The effects {listing(dict.fromkeys(it.intent.name for it in undone))} of run "
                f"{latest.id!r} were undone, and thread {latest.thread!r} still has the state that "
                "it wrote. Overwrite their results in the input, or use a new thread."
            )
        if latest is None or (latest.status in (*ENDED, RunStatus.WAITING) and not latest.wake_at):
            return
        if next(self._reader.backwards(ROOT)).event != RunStopped(_STREAM_CLOSED):
            warn(
                f"Thread {latest.thread!r} had an unfinished run, {latest.id!r}, and new input "
                "has cancelled it. To finish a run first, call invoke(None, config) or resume()."
            )

    def _latest_run(self) -> RunRow | None:
        runs = self._journal.runs.find(thread=self._reader.thread, limit=1)
        return runs[0] if runs else None

    def _check_patience(self) -> None:
        """Waiting for the very run that was asked for is not a fault, however long it takes."""
        task = self._calling_task
        if task and not task.is_over and runs_on(task, self._journal, self._reader.thread):
            raise ThreadBusyError(
                f"Task {task.path!r} cannot change thread {self._reader.thread!r} from the side, "
                "since its own run holds it. Return the update from the task instead."
            )
        if scheduler().monotonic() < self._deadline:
            return
        latest, holder = self._latest_run(), self._journal.leases.ownership(self._reader.thread)
        if holder is not None and (latest is None or latest.id != self._run_id):
            raise ThreadBusyError(
                f"Thread {self._reader.thread!r} has been held by {describe_owner(holder.owner)} "
                f"for over {THREAD_WAIT_SECONDS:.0f} s. Try again later, or use another thread."
            )

    def _check_same(self, run: RunRow, stored: dict[str, Stored]) -> None:
        if run.flow != self.plan.name:
            difference = f"of the flow {run.flow!r}"
        elif run.thread != self._reader.thread:
            difference = f"on the thread {run.thread!r}"
        elif keys := _differing_keys(self._reader.first_start_of(run), stored, self._settings):
            difference = f"with another input (it differs in {listing(keys)})"
        else:
            return
        raise RunConflictError(
            f"There already is a run {run.id!r} {difference}. Use a new id, or resume that run."
        )


def runs_on(attempt: Attempt, journal: Journal, thread: str) -> bool:
    """Whether the run that the attempt is part of holds this thread."""
    flow = attempt.flow
    while flow.recorder is None and flow.parent is not None:
        flow = flow.parent.flow
    if flow.recorder is None or flow.recorder.reader.thread != thread:
        return False
    return flow.recorder.reader.journal.identity == journal.identity


def _differing_keys(
    started: RunStarted, stored: dict[str, Stored], settings: Mapping[str, Any]
) -> list[str]:
    if GIVEN in settings and settings[GIVEN] == started.settings.load().get(GIVEN):
        return []
    old = started.input
    return [
        k
        for k in old | stored
        if k not in old or k not in stored or not are_equal(old[k], stored[k])
    ]
