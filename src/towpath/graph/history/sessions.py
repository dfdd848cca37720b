"""A call of a graph on a thread: with a `Command`, or from a checkpoint of the caller's choice."""

from typing import Any

from towpath.core.errors import EmptyInputError, InvalidInputError, RunConflictError
from towpath.core.events import CheckpointRef, RunResumed, RunRetried
from towpath.core.state.questions import Questions
from towpath.core.state.resume_point import CheckpointRecord
from towpath.core.status import ENDED, RunStatus
from towpath.core.superstep.commands import Command, has_answer
from towpath.core.superstep.results import StepResult
from towpath.graph.compiler import Program
from towpath.graph.history.resume import Reply
from towpath.graph.state.updates import as_writes
from towpath.graph.supersteps import rule_of
from towpath.journal.leases import LeaseManager
from towpath.journal.log.effects import read_effect_state
from towpath.journal.protocols import ROOT, RunRow
from towpath.journal.state.history import History, checkpoint_seq
from towpath.runtime.context import FlowContext
from towpath.runtime.effects.branching import CheckpointEffects, listed
from towpath.runtime.opening import resuming
from towpath.runtime.opening.session import store_input
from towpath.runtime.opening.thread import ThreadSession
from towpath.runtime.options import RunOptions
from towpath.runtime.recording import Recorder
from towpath.system.diagnostics import warn


class GraphSession(ThreadSession):
    def __init__(
        self,
        program: Program,
        input: Any,
        options: RunOptions,
        leases: LeaseManager,
        thread: str,
    ) -> None:
        self._program = program
        self._command: Command[Any] | None = input if isinstance(input, Command) else None
        is_new = input is not None and self._command is None
        values = program.plan.check_input(input) if is_new else None
        super().__init__(program.plan, values, options, leases, thread)
        # Taken out, so that a graph that a node calls with this config does not look for them.
        configurable = options.config["configurable"]
        self._scope: str = configurable.pop("checkpoint_ns", None) or ROOT
        self._checkpoint_id = configurable.pop("checkpoint_id", None)
        configurable.pop("checkpoint_map", None)
        answers = self._command is not None and has_answer(self._command)
        self._reply = Reply(input.resume, self._codec) if answers else None

    def open(self) -> FlowContext | None:
        if self._reply is not None and self._checkpoint_id is None:
            self._reply.look(self._reader)
        return super().open()

    def _start(self, recorder: Recorder, latest: RunRow | None) -> FlowContext:
        command = self._command
        if self._checkpoint_id is not None:
            origin = self._origin_places()
            head = History(self._reader, ROOT).newest()
            assert head is not None
            is_unused_branch = head.checkpoint.source in ("update", "fork") and len(origin) == 1
            goes_on = command is not None or (is_unused_branch and self._stored is None)
            if head.seq != origin[0].seq or not goes_on:
                return self._branch(recorder, latest, origin)
        if command is None:
            return super()._start(recorder, latest)
        if latest is None:
            if self._reply is not None:
                warn(
                    f"Thread {self._reader.thread!r} is new, so it has no question, and the answer "
                    "is dropped. Check the thread_id."
                )
            self._input = self._program.reader.as_input(command)
            self._stored = store_input(self._codec, self.plan, self._input)
            return super()._start(recorder, latest)
        has_ended = latest.status in (RunStatus.SUCCEEDED, RunStatus.CANCELLED)
        if has_ended and (command.update is not None or command.goto):
            flow, _ = self._take_up(recorder, latest, None)
        else:
            flow = self._replayed(recorder, latest)
        if self._reply is not None:
            self._reply.hand_in(flow.run.answers, flow.run.answers.questions, self._reader, False)
        if flow.machine.ended:
            return flow
        if not has_ended:
            resuming.reopen(flow)
        if not flow.machine.termination.awaits_effects:
            self._obey(flow, command)
        resuming.go_on(flow, {})
        return flow

    def _branch(
        self, recorder: Recorder, latest: RunRow | None, origin: list[CheckpointRef]
    ) -> FlowContext:
        if self._stored is not None:
            self._warn_of_dropping(latest)
            flow = self._new_run(recorder, latest)
            self._restore(recorder, flow, origin[0].seq)
            flow.machine.begin(self._input, self._stored)
            return flow
        flow, step = self._take_up(recorder, latest, origin[0].seq)
        assert step is not None
        flow.machine.rule.fork(step, origin)
        if self._reply is not None:
            self._reply.hand_in(flow.run.answers, Questions(step.events), self._reader, True)
        if self._command is not None:
            self._obey(flow, self._command)
        resuming.go_on(flow, {})
        return flow

    def _take_up(
        self, recorder: Recorder, latest: RunRow | None, seq: int | None
    ) -> tuple[FlowContext, CheckpointRecord | None]:
        """Stand at a checkpoint, with its tasks not begun. Only an unfinished run goes on there."""
        head = History(self._reader, ROOT).newest()
        is_head = seq is None or (head is not None and head.seq == seq)
        if is_head and latest is not None and self._can_be_reopened(latest):
            recorder.writer.run = latest
            flow = self._root_flow(recorder, latest.id, read_effect_state(self._reader, latest.id))
            flow.run.effect_log.note_crash()
            if latest.status is RunStatus.FAILED:
                flow.machine.record(RunRetried())
            flow.machine.record(RunResumed())
        else:
            if head is not None:
                self._guard_effects(head if is_head else None, seq or head.seq)
            flow = self._new_run(recorder, latest)
        step = self._restore(recorder, flow, seq)
        flow.machine.move(RunStatus.RUNNING)
        return flow, step

    def _can_be_reopened(self, run: RunRow) -> bool:
        """A failed run goes on as itself if it has effects, so that they are not called again."""
        if run.status in (RunStatus.SUCCEEDED, RunStatus.CANCELLED):
            return False
        effect_state = read_effect_state(self._reader, run.id)
        if run.status is RunStatus.FAILED:
            return bool(effect_state.effects) and not effect_state.undone()
        if effect_state.cancellation or run.status in (
            RunStatus.COMPENSATING,
            RunStatus.NEEDS_ATTENTION,
        ):
            why = "is being cancelled" if effect_state.cancellation else f"has status {run.status}"
            raise RunConflictError(
                f"The run of thread {run.thread!r} {why}, so its state cannot be changed. Resolve "
                "any effects that need attention, and resume it."
            )
        return True

    def _guard_effects(self, head: CheckpointRecord | None, seq: int) -> None:
        """For a new run that goes on from this checkpoint, which may be the thread's `head`."""
        reader, repeats = self._reader, []
        for run in reader.journal.runs.find(
            thread=reader.thread, limit=None if head is None else 1
        ):
            if run.last_seq < seq and run.status in ENDED:
                break
            effects = CheckpointEffects(reader, run.id)
            effects.check_none_undone_before(seq, ", or give the thread new input")
            repeats += effects.repeatable_from(seq)
            if (
                head
                and effects.effect_state.cancellation
                and (head.checkpoint.next or head.checkpoint.sends)
            ):
                raise RunConflictError(
                    f"Run {run.id!r} was cancelled there, and that is final. Give the thread new "
                    "input, or fork the run."
                )
        if repeats:
            warn(
                f"The effects {listed(repeats)} were called after this checkpoint, and going on "
                "from it can call them again. A key=... would prevent that."
            )

    def _restore(
        self, recorder: Recorder, flow: FlowContext, seq: int | None
    ) -> CheckpointRecord | None:
        history = History(self._reader, recorder.scope)
        head = history.newest()
        if seq is None or (head is not None and head.seq == seq):
            return resuming.restore(flow, history)
        older = History.back_from(self._reader, recorder.scope, seq)
        assert older is not None
        return resuming.restore(flow, older, is_head=False)

    def _origin_places(self) -> list[CheckpointRef]:
        """The checkpoint that the config names, after those of the flows around it."""
        seq = checkpoint_seq(self._reader.thread, self._checkpoint_id)
        history = None if seq is None else History.back_from(self._reader, self._scope, seq)
        if history is None or (step := history.newest()) is None:
            raise (EmptyInputError if self._is_bare_resume else InvalidInputError)(
                f"Thread {self._reader.thread!r} has no checkpoint {self._checkpoint_id!r}. Take "
                "the config from get_state_history(), or leave checkpoint_id out."
            )
        return [*step.checkpoint.within, CheckpointRef(self._scope, step.seq)]

    @property
    def _is_bare_resume(self) -> bool:
        return type(self) is GraphSession and self._stored is None and self._command is None

    def _obey(self, flow: FlowContext, command: Command[Any]) -> None:
        reader, rule, who = self._program.reader, rule_of(flow), "The Command"
        update = reader.read(command, who)
        if update.pairs or update.goto:
            writes = as_writes(update.pairs)
            rule.amend(StepResult(writes, *reader.destinations(update.goto, who, self._codec)))
            reader.check(rule.state, writes)
