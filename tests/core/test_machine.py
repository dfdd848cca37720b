"""The machine alone: no thread, no clock and no journal."""

import pytest
from support.tasks import arguments

from towpath import DAG, RunStatus, Task, TaskStatus, retry_policy
from towpath.core.machine import Machine
from towpath.core.rule import MachineConfig
from towpath.core.status import RUN_MOVES, TASK_MOVES, IllegalMoveError, move_run
from towpath.system.diagnostics import describe


def begun(*tasks, slots=32):
    machine = Machine(DAG(tasks)._plan, MachineConfig(slots, 100, describe, pytest.fail))
    machine.begin({})
    return machine


def started(machine):
    return {task.label: task for task in machine.advance()}


def test_a_task_starts_when_its_own_dependencies_settle():
    machine = begun(
        Task("slow", arguments), Task("quick", arguments), Task("next", arguments, after="quick")
    )
    running = started(machine)
    machine.complete(running["quick"], 1, None, 0)
    assert list(started(machine)) == ["next"]
    assert running["slow"].status is TaskStatus.RUNNING


def test_a_task_that_waits_for_its_retry_holds_no_slot():
    policy = retry_policy(base_delay=10)
    machine = begun(Task("a", arguments, retry_policy=policy), Task("b", arguments), slots=1)
    [a] = machine.advance()
    machine.fail(a, OSError(), describe(OSError(), "a"), 0, now=100, chance=0)
    [b] = machine.advance()
    machine.complete(b, None, None, 0)

    machine.tick(109.9)
    assert (machine.advance(), machine.wake_at, machine.active) == ([], 110, True)
    machine.tick(110)
    assert (machine.advance(), a.attempt) == ([a], 2)


def test_an_illegal_change_of_status_raises():
    [task] = begun(Task("a", arguments)).advance()
    with pytest.raises(IllegalMoveError, match="running, and cannot become skipped"):
        task.move(TaskStatus.SKIPPED)
    with pytest.raises(IllegalMoveError):
        move_run(RunStatus.SUCCEEDED, RunStatus.RUNNING)


def test_the_tables_cover_every_status():
    assert (set(TASK_MOVES), set(RUN_MOVES)) == (set(TaskStatus), set(RunStatus))
