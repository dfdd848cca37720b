"""Programs that kill a team of agents in each of its calls in turn, for `support.aliased`."""

import os
import signal
import tempfile
from contextlib import chdir
from itertools import count

from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command
from libraries import teams
from support.peers import THREAD
from support.processes import lines


def _finish(team, input):
    with SqliteSaver.from_conn_string("threads.db") as saver:
        graph = team.copy({"checkpointer": saver})
        result = graph.invoke(input, THREAD, durability="sync")
        if "__interrupt__" in result:
            result = graph.invoke(Command(resume="yes"), THREAD, durability="sync")
        return result


def _is_killed(team, at):
    if (child := os.fork()) == 0:
        try:
            os.environ["DIE_AT"] = str(at)
            _finish(team, {"messages": [("user", "Buy tea.")]})
        finally:
            os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL


def _killed_in_each_call(team):
    """Only the call that was cut short may be made again."""
    trials = []
    for at in count(1):
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            if not _is_killed(team, at):
                whole = lines(teams.CALLS)
                break
            yield _finish(team, None)
            trials.append(lines(teams.CALLS))
    assert len(trials) == len(whole) > 5
    for at, calls in enumerate(trials, 1):
        assert calls == whole[:at] + whole[at - 1 :]
    yield whole


def a_deep_agent():
    yield from _killed_in_each_call(teams.deep)


def a_supervisor():
    yield from _killed_in_each_call(teams.supervisor)


def a_swarm():
    yield from _killed_in_each_call(teams.swarm)
