"""One seed: a flow, the faults that befall it, and the promises that must hold throughout."""

import warnings
from collections import Counter
from random import Random

from support.tasks import exactly

from simulation.flows import TIMEOUT, Flows
from simulation.scheduler import Scheduler
from towpath import (
    NOT_DONE,
    Engine,
    Fatal,
    JournalError,
    LeaseLostError,
    RunConflictError,
    effect,
    get_runtime,
    interrupt,
    sleep,
)
from towpath.engine.follower import Follower
from towpath.execution.attempt import running_attempt
from towpath.journal.base import Append
from towpath.journal.leases import Keeper
from towpath.journal.memory import MemoryJournal

KINDS = ("plain", "idempotent", "reconciled", "keyed")


def check_seed(seed):
    """Gives what happened, counted by kind."""
    trial = Trial(seed, has_faults=True)
    run = trial.carry_out()
    is_plain = {task.status for task in run.tasks} == {"completed"} and not trial.flows.has_race
    is_plain &= not any(task.replaces for task in run.tasks)  # Its `finally` has run without it.
    handled = any(it.stand_in == "error_handler" for task in run.tasks for it in task.history)
    if run.status == "succeeded" and is_plain and not handled:
        undisturbed = Trial(seed, has_faults=False).carry_out()
        assert exactly(run.result) == exactly(undisturbed.result), "the result is another"
    return trial.seen + Counter([run.status.value])


class Trial(MemoryJournal):
    """It is also the run's journal, so it can fail a write and look at each event as it lands."""

    def __init__(self, seed, has_faults):
        super().__init__()
        self.name, self.seen, self.broken = f"seed {seed}", Counter(), []
        self._shape, self._chance = Random(seed), Random(f"faults {seed}")
        self._faults_left = self._chance.choice([1, 2, 4, 8]) if has_faults else 0
        self.clock = Scheduler(self._chance)
        self._engine = Engine(":memory:")
        self._engine._keeper = Keeper(self, 3600)
        self._engine._keeper._is_tending = True  # It has no thread of its own here.
        self._follower, self._events, self._leases = None, [], []
        self._is_dead = self._is_cancelled = False
        self._held, self._undone, self._calls, self._newest_first = {}, set(), {}, []
        self._effects = [self._effect(kind, undoes) for kind in KINDS for undoes in (True, False)]
        self.flows = Flows(self._shape, self._work)

    def carry_out(self):
        flow = self.flows.any()
        with self.clock.in_charge(), warnings.catch_warnings(action="ignore"):
            for _ in range(100):
                if (run := self._take_up(flow)) and run.status in (
                    "succeeded",
                    "failed",
                    "cancelled",
                ):
                    break
            else:
                raise AssertionError("the run does not end")
            self.clock.drain()
        self._check_ending(run)
        assert not self.broken, self.broken[0]
        return run

    def promise(self, holds, otherwise):
        """Not an assertion, which the engine would take for a task's failure."""
        if not holds:
            self.broken.append(otherwise)

    # Faults.

    def _befalls(self, one_in, *faults):
        if not self._faults_left or self._chance.randrange(one_in):
            return None
        self._faults_left -= 1
        fault = self._chance.choice(faults)
        self.seen[fault] += 1
        return fault

    def _hazard(self, *errors):
        """A moment in user code, at which other threads may run and anything may happen."""
        self.clock.pause()
        fault = self._befalls(8, "crash", "hang", "cancel", *errors)
        if fault == "hang":
            self.clock.sleep(self._chance.choice([1.5, 3]) * TIMEOUT)
        elif fault == "cancel" and not self._is_dead:
            self._cancel()
        self._is_dead |= fault == "crash"
        if self._is_dead:
            raise JournalError("The process is dead.")
        if fault in errors:
            raise fault()

    def _cancel(self):
        try:
            self._engine.get("r").cancel()
        except (RunConflictError, JournalError):
            return
        self._is_cancelled = True

    def append(self, append):
        lease, runs = append.lease, append.runs
        fault = None if self._is_dead else self._befalls(25, "crash", "lost acknowledgement")
        self._is_dead |= fault == "crash"
        if not self._is_dead:
            super().append(append)
            self._leases += [lease] * (lease not in self._leases)
            self._follower = self._follower or Follower(self, runs[0])
            for event in self._follower.catch_up():
                self._check_event(event)
        if self._is_dead or fault:
            raise JournalError("The write was not acknowledged.")

    # The user's code, and the world that it changes.

    def _work(self, needs):
        effects = self._shape.choices(self._effects, k=self._shape.choice([0, 0, 1, 1, 2]))
        asks, sleeps = (self._shape.randrange(8) == 0 for _ in range(2))

        def work():
            attempt = running_attempt("work")
            self._check_start(attempt, needs)
            self._hazard(ValueError, ValueError, Fatal)
            for number, call in enumerate(effects):
                call(f"{attempt.path} {attempt.task.node.role} {number}")
            if asks:
                self.promise(interrupt("ok?") == "yes", "an answer has changed")
            if sleeps:
                sleep(100)
            self._hazard(ValueError)

        return work

    def _effect(self, kind, undoes):
        def call(what):
            key, attempt = get_runtime().idempotency_key, running_attempt("call")
            self.promise(key in self._calls, f"{what} was called before its intent was stored")
            is_shielded = attempt.execution.is_shielded or attempt.task.is_shielded
            self.promise(is_shielded or not self._is_cancelled, f"{what} began after the cancel")
            self._hazard(ValueError, ConnectionResetError)
            is_repeat = key not in self._held if kind == "idempotent" else True
            self.promise(not (is_repeat and what in self._held.values()), f"{what} was repeated")
            self._held[key] = what
            self._hazard(ConnectionResetError)
            return what

        def undo(result, what):
            key = get_runtime().idempotency_key.removesuffix("~undo")
            self.promise(self._held.get(key) == result == what, f"{what} was undone, and not done")
            self._hazard(OSError)
            self._undone.add(key)

        def reconcile(key, what):
            self._hazard(OSError)
            return self._held.get(key, NOT_DONE)

        return effect(
            call,
            name=f"{kind}_{'undone' if undoes else 'kept'}",
            key=str if kind == "keyed" else None,
            idempotent=kind == "idempotent",
            reconcile=reconcile if kind in ("reconciled", "keyed") else None,
            compensate=undo if undoes else None,
        )

    # The person who looks after the run.

    def _take_up(self, flow):
        try:
            run = self._engine.run(flow, id="r")
            if run.status in ("waiting", "needs_attention"):
                self._help(run)
                run.resume()
            return run
        except JournalError:
            if self._is_dead:
                self.clock.drain()
            self._is_dead = False
            return None

    def _help(self, run):
        if self._befalls(6, "cancel"):
            self._cancel()
        elif stuck := [it for it in run.effects if it.needs_attention]:
            self.clock.drain()
            self.seen["resolved"] += 1
            is_in_doubt = stuck[0].status in ("unknown", "started")
            what = self._held.get(stuck[0].key) if is_in_doubt else None
            run.resolve(stuck[0], done=what is not None, result=what)
        elif run.questions:
            run.answer("yes", run.questions[0])
        elif run.wakes_at:
            self.clock.sleep(100)

    # The promises.

    def _check_start(self, attempt, needs):
        """Finished work never runs again, and what a task depends on is stored before it starts."""
        if self._is_dead or not attempt.is_wanted:
            return
        stored, prefix = self._follower.timeline.by_name, attempt.execution.machine.setup.prefix
        status = stored[attempt.path].task.status if attempt.path in stored else None
        self.promise(status == "running", f"{attempt.path} runs, and is stored as {status}")
        for name in needs:
            is_settled = stored[prefix + name].task.status in (
                "completed",
                "aborted",
                "skipped",
                "cancelled",
            )
            self.promise(is_settled, f"{attempt.path} runs before {name} is stored")

    def _check_event(self, event):
        last = self._events[-1] if self._events else None
        self._events.append(event)
        self.promise(last is None or event.seq > last.seq, "events are out of order")
        if event.error is not None and event.kind == "task_failed":
            self.seen[f"task {event.error.kind}"] += 1
            is_ours = event.error.type in (
                "AssertionError",
                "IllegalMoveError",
                "KeyError",
                "ContractError",
                "TypeError",
                "AttributeError",
                "RuntimeError",
            )
            self.promise(not is_ours, f"{event.error}\n{event.error.traceback}")
        if event.kind == "effect_started":
            self._calls[event.effect] = event.seq
        elif event.kind == "run_compensating":
            self._newest_first = []
        elif event.kind == "compensation_started" and event.effect not in self._newest_first:
            self.seen["compensated"] += 1
            self._check_order(event.effect)
        if len(self._leases) > 1 and event.kind == "run_resumed":
            try:
                super().append(Append(self._leases[-2]))
                self.promise(False, "a replaced owner could write")
            except LeaseLostError:
                pass

    def _check_order(self, key):
        def seqs(key, kind):
            return [it.seq for it in self._events if (it.effect, it.kind) == (key, kind)]

        for undone in self._newest_first:
            is_older = seqs(undone, "effect_completed")[0] < seqs(key, "effect_started")[0]
            self.promise(not is_older, "an effect was undone before a newer one")
        self._newest_first.append(key)

    def _check_ending(self, run):
        read_again = [(it.seq, it.kind, it.task) for it in run.events()]
        self.promise(
            read_again == [(it.seq, it.kind, it.task) for it in self._events], "history has changed"
        )
        self.promise(run.status == "cancelled" or not self._is_cancelled, "a cancel was lost")
        self.promise((run.error is None) == (run.status != "failed"), "the error does not fit")
        for task in run.tasks:
            self.promise(
                task.status not in ("running", "waiting", "failed"), f"{task} is left over"
            )
        for it in run.effects:
            has_held, must_undo = (
                it.key in self._held,
                run.status != "succeeded" and "undone" in it.name,
            )
            self.promise(
                (it.key in self._undone) == (has_held and must_undo), f"{it} is not as it should be"
            )
            if it.status != "unknown":
                self.promise(has_held == (it.status != "failed"), f"{it} is not what happened")
            else:
                self.promise("idempotent" in it.name and not must_undo, f"{it} was left in doubt")
