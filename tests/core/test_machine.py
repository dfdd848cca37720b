"""The machine alone, on both start rules: no thread, no clock, no journal and no driver."""

import operator
from typing import Annotated, TypedDict

import pytest
from support.tasks import arguments

from towpath import (
    DAG,
    START,
    Budget,
    Pool,
    RunStatus,
    StateGraph,
    Task,
    TaskStatus,
    retry_policy,
)
from towpath.core import events, recovery
from towpath.core.config import MachineConfig
from towpath.core.instructions import Acquire, Commit, Load, Seal
from towpath.core.machine import Machine
from towpath.core.policies.budget import BudgetUsage
from towpath.core.policies.crashes import CRASH_LIMIT, SUSPECT_CRASHES
from towpath.core.policies.limits import DEFAULT_LIMITS
from towpath.core.registry import RULES
from towpath.core.state.effects import EffectState
from towpath.core.state.resume_point import CheckpointRecord
from towpath.core.status import RUN_MOVES, TASK_MOVES, IllegalMoveError, move_run
from towpath.core.superstep.results import StepResult
from towpath.core.values import Stored
from towpath.journal.codec.encoding import Codec
from towpath.journal.state.deltas import DeltaEncoder
from towpath.system.diagnostics import describe

CODEC = Codec(DEFAULT_LIMITS, portable=False)


class State(TypedDict):
    done: Annotated[list, operator.add]


class Dags:
    """Builds DAGs, and results as their rule takes them."""

    def plan(self, needs, **options):
        tasks = [Task(it, arguments, after=needs[it], **options.get(it, {})) for it in needs]
        return DAG(tasks)._plan

    def result(self, task):
        return task.label, CODEC.store(task.label, "a result")

    def restore(self, machine, recorded):
        return recorded


class Graphs:
    """Builds state graphs of the same shapes."""

    def plan(self, needs, **options):
        builder = StateGraph(State)
        for name, sources in needs.items():
            builder.add_node(name, lambda state: {}, **options.get(name, {}))
            builder.add_edge(sources[0] if sources else START, name)
        return builder.compile()._plan

    def result(self, task):
        writes = {"done": [task.label]}
        return StepResult(writes), events.StoredResult(
            {"done": CODEC.store([task.label], "a write")}
        )

    def restore(self, machine, recorded):
        last = max(at for at, it in enumerate(recorded) if type(it) is events.StoredCheckpoint)
        machine.rule.restore(CheckpointRecord(last, 0, recorded[last], [], []), {})
        return recorded[last + 1 :]


@pytest.fixture(params=[Dags(), Graphs()], ids=["dag", "superstep"])
def kind(request):
    return request.param


def new_machine(plan, slots=32, usage=None, **config):
    settings = MachineConfig(slots, 100, describe, pytest.fail, EffectState(), **config)
    return Machine(plan, RULES[plan.rule_name], settings, usage)


def begun(plan, **options):
    machine = new_machine(plan, **options)
    machine.begin({}, {})
    return machine


def recorded(plan, **options):
    return begun(plan, encoder=DeltaEncoder(CODEC, ()), **options)


def resumed(kind, plan, history):
    machine = new_machine(plan, encoder=DeltaEncoder(CODEC, ()))
    recovery.replay(machine, kind.restore(machine, history))
    recovery.reopen(machine, {})
    machine.rule.recover({}, machine.settled_earlier)
    return machine


def started(machine, now=0):
    return {task.label: task for task in machine.advance(now)}


def complete(machine, kind, task):
    machine.complete(task, *kind.result(task), 0)


def fail(machine, task, now=0):
    machine.fail(task, OSError(), describe(OSError(), task.label), 0, now=now, chance=0)


def instruction(machine):
    [only] = machine.instructions
    machine.instructions.clear()
    return only


UNEVEN = {"slow": [], "quick": [], "next": ["quick"]}
CHAIN = {"a": [], "b": ["a"]}


def test_a_dag_starts_a_task_when_its_own_dependencies_settle():
    machine = begun(Dags().plan(UNEVEN))
    running = started(machine)
    complete(machine, Dags(), running["quick"])
    assert list(started(machine)) == ["next"]
    assert running["slow"].status is TaskStatus.RUNNING


def test_a_graph_starts_a_task_when_the_whole_step_before_has_ended():
    machine = begun(Graphs().plan(UNEVEN))
    running = started(machine)
    complete(machine, Graphs(), running["quick"])
    assert started(machine) == {}
    complete(machine, Graphs(), running["slow"])
    assert list(started(machine)) == ["next"]
    assert machine.rule.state == {"done": ["quick", "slow"]}


def test_a_result_shares_a_commit_with_the_next_start(kind):
    machine = recorded(kind.plan(CHAIN))
    [a] = machine.advance(0)
    machine.events.clear()
    complete(machine, kind, a)
    machine.advance(0)
    of_tasks = [
        (type(it), it.name) for it in machine.events if type(it) is not events.StoredCheckpoint
    ]
    assert of_tasks == [(events.TaskCompleted, "a"), (events.TaskStarted, "b")]


def test_a_task_that_waits_for_its_retry_holds_no_slot(kind):
    plan = kind.plan({"a": [], "b": []}, a={"retry_policy": retry_policy(base_delay=10)})
    machine = begun(plan, slots=1)
    [a] = machine.advance(100)
    fail(machine, a, now=100)
    [b] = machine.advance(100)
    complete(machine, kind, b)

    machine.tick(109.9)
    assert (machine.advance(109.9), machine.wake_at, machine.active) == ([], 110, True)
    machine.tick(110)
    assert (machine.advance(110), a.attempt) == ([a], 2)


@pytest.mark.parametrize(("now", "status"), [(4, RunStatus.WAITING), (5, RunStatus.RUNNING)])
def test_the_time_that_it_is_told_decides_whether_it_waits_for_a_retry(kind, now, status):
    plan = kind.plan({"a": []}, a={"retry_policy": retry_policy(base_delay=10)})
    machine = begun(plan, max_inline_wait=5)
    fail(machine, *machine.advance(0))
    assert (machine.advance(now), machine.status) == ([], status)


def test_a_budget_is_held_against_the_time_that_it_is_told(kind):
    usage = BudgetUsage("flow", Budget(seconds=10), None, events.BudgetUsed(""), now=0)
    machine = begun(kind.plan(CHAIN), usage=usage)
    complete(machine, kind, *machine.advance(9))
    assert (machine.advance(10), machine.failure.kind) == ([], "budget")


def test_a_pooled_task_starts_only_with_a_permit_and_holds_up_no_other(kind):
    pool = {"pool": Pool("of the machine's tests")}
    machine = begun(kind.plan({"a": [], "b": [], "free": []}, a=pool, b=pool))
    assert machine.advance(0) == []
    first = instruction(machine)
    assert (type(first), first.task.label) == (Acquire, "a")
    machine.admission.grant(first.task)
    assert machine.advance(0) == []
    machine.admission.deny(instruction(machine).task)
    assert list(started(machine)) == ["a", "free"]

    assert machine.advance(1) == []
    machine.admission.grant(instruction(machine).task)
    assert list(started(machine)) == ["b"]


@pytest.mark.parametrize(
    ("is_cancelled", "status"), [(False, RunStatus.SUCCEEDED), (True, RunStatus.CANCELLED)]
)
def test_a_recorded_run_ends_only_once_its_inbox_is_sealed(kind, is_cancelled, status):
    machine = recorded(kind.plan({"a": []}))
    complete(machine, kind, *machine.advance(0))
    machine.advance(0)
    assert (machine.instructions, machine.status) == ([Seal(is_pausing=False)], RunStatus.RUNNING)
    while machine.instructions:
        instruction(machine)
        machine.termination.sealed(is_cancelled)
    assert machine.events[-1] == events.RunEnded(status, None, [])


def test_an_answer_that_comes_as_the_run_pauses_keeps_it_going(kind):
    machine = recorded(kind.plan({"a": []}))
    [a] = machine.advance(0)
    machine.wait(a, [events.Asked("id", "a", None)], 0)
    machine.advance(0)
    assert instruction(machine) == Seal(is_pausing=True)
    machine.termination.sealed(answered=[a])
    assert (machine.advance(0), a.attempt) == ([a], 2)


def test_a_cancel_stops_what_runs_and_starts_nothing(kind):
    machine = begun(kind.plan(CHAIN))
    [a] = machine.advance(0)
    machine.cancel()
    assert (machine.advance(0), machine.cancels) == ([], [a])
    assert (a.status, machine.status) == (TaskStatus.CANCELLED, RunStatus.CANCELLED)


def test_a_replay_repeats_only_the_task_that_was_in_flight(kind):
    plan = kind.plan({"a": [], "b": []})
    first = recorded(plan)
    complete(first, kind, started(first)["a"])

    machine = resumed(kind, plan, first.events)
    machine.tick(0)
    [b] = machine.advance(0)
    assert (b.label, b.attempt, b.crashes) == ("b", 2, 1)


def crashed(kind, plan, times):
    machine, history = recorded(plan), []
    for _ in range(times):
        machine.tick(0)
        machine.advance(0)
        history += machine.events
        machine = resumed(kind, plan, history)
    machine.tick(0)
    return machine


def test_a_task_that_keeps_crashing_is_given_up(kind):
    machine = crashed(kind, kind.plan(CHAIN), CRASH_LIMIT)
    assert (machine.advance(0), machine.failure.kind) == ([], "crashed")


def test_the_result_of_a_suspect_is_committed_before_anything_follows_from_it(kind):
    machine = crashed(kind, kind.plan(CHAIN), SUSPECT_CRASHES)
    [a] = machine.advance(0)
    complete(machine, kind, a)
    assert (machine.advance(0), type(machine.events[-1])) == ([], events.TaskCompleted)
    assert instruction(machine) == Commit(a)
    machine.committed(a)
    assert list(started(machine)) == ["b"]


class OnDisk(Stored):
    """A value that cannot be read until it has been fetched."""

    is_fetched = False

    def __init__(self, value):
        self._value = value

    def fetch(self):
        self.is_fetched = True

    def load(self):
        assert self.is_fetched, "The core has read the journal."
        return self._value


@pytest.mark.parametrize(
    ("task", "options", "starts"),
    [
        ({"when": lambda a: a == [7]}, {}, ["b"]),
        ({"for_each": "a"}, {}, ["b[0]"]),
        (None, {"succeeded_when": lambda result: result == {"a": [7]}}, []),
    ],
    ids=["condition", "for_each", "succeeded_when"],
)
def test_a_dag_asks_for_the_stored_values_that_it_must_read(task, options, starts):
    following = [] if task is None else [Task("b", arguments, depends_on="a", **task)]
    plan = DAG([Task("a", arguments), *following], **options)._plan
    value = OnDisk([7])
    history = [events.TaskStarted("a", None, 1), events.TaskCompleted("a", None, 0, value)]
    machine = resumed(Dags(), plan, history)

    assert (machine.advance(0), instruction(machine)) == ([], Load([value]))
    value.fetch()
    machine.loaded()
    assert (list(started(machine)), machine.failure) == (starts, None)


def test_an_illegal_change_of_status_raises(kind):
    [task] = begun(kind.plan({"a": []})).advance(0)
    with pytest.raises(IllegalMoveError, match="running, and cannot become skipped"):
        task.move(TaskStatus.SKIPPED)
    with pytest.raises(IllegalMoveError):
        move_run(RunStatus.SUCCEEDED, RunStatus.RUNNING)


def test_the_tables_cover_every_status():
    assert (set(TASK_MOVES), set(RUN_MOVES)) == (set(TaskStatus), set(RunStatus))
