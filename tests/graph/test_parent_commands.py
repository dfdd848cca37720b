import threading
import warnings

import pytest
from support.peers import THREAD, Side, State

from towpath import Command, TowpathWarning

side = Side("towpath.langgraph")


def test_of_two_commands_for_the_parent_the_first_tasks_counts_and_the_other_is_named():
    is_second_done = threading.Event()

    def first(state):
        is_second_done.wait(10)
        return Command(graph=Command.PARENT, goto="x")

    def second(state):
        is_second_done.set()
        return Command(graph=Command.PARENT, goto="y")

    inner = side.graph(">first", ">second", first=first, second=second).compile()
    graph = side.saved(side.graph(">inner", "x>", "y>", inner=inner))
    with pytest.warns(TowpathWarning, match="'inner/first' counts, and that of 'inner/second' is"):
        assert graph.invoke({}, THREAD) == {"log": ["x"]}


def test_a_subgraphs_own_keys_are_passed_on_without_a_warning_but_a_slip_is_named():
    class Inner(State):
        own: int
        remaining_steps: side.RemainingSteps

    def hand_up(state):
        return Command(graph=Command.PARENT, update=state | {"own": 1, "lgo": []})

    inner = side.graph(">hand_up", schema=Inner, hand_up=hand_up).compile()
    with warnings.catch_warnings(record=True, action="always") as caught:
        side.graph(">inner", inner=inner).compile().invoke({})
    assert [str(it.message).partition(",")[0] for it in caught] == ["Node 'inner' wrote 'lgo'"]
