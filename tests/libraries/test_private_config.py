import subprocess

import pytest
from support.aliased import ALIASED, same_under_the_alias
from support.peers import Side
from support.processes import environment

test_a_config_reaches_what_it_does_on_langgraph = same_under_the_alias(
    "libraries.private_config_programs"
)

LOST_WRITES = """
import operator, warnings
from typing import Annotated, TypedDict
from langgraph.graph import START, StateGraph
from towpath import ContractError, effect, get_config

class State(TypedDict):
    log: Annotated[list, operator.add]

def graph_of(node):
    return StateGraph(State).add_node("a", node).add_edge(START, "a").compile()

def write(state=None):
    get_config()["configurable"]["__pregel_send"]([("log", ["sent"])])

@effect
def writes():
    write()

@effect
def calls_a_graph():
    return graph_of(write).invoke({})

try:
    graph_of(lambda state: writes()).invoke({})
except ContractError as error:
    print(error)
print(graph_of(lambda state: calls_a_graph()).invoke({}))

configs = []
graph_of(lambda state, config: configs.append(config)).invoke({})
with warnings.catch_warnings(record=True) as caught:
    configs[0]["configurable"]["__pregel_send"]([("log", ["late"])])
print(caught[0].message)
"""


@pytest.mark.thorough
def test_a_write_that_would_be_lost_is_refused_or_named(tmp_path):
    (tmp_path / "app.py").write_text(LOST_WRITES)
    said = subprocess.check_output([*ALIASED, "app.py"], cwd=tmp_path, env=environment(), text=True)
    in_effect, in_its_graph, late = said.splitlines()
    assert in_effect.startswith("Task 'a' has written to the state inside an effect.")
    assert in_its_graph == "{'log': ['sent']}"
    assert late.startswith("Task 'a' had returned when")


def test_without_the_alias_a_config_has_no_private_keys():
    graph = Side("towpath.langgraph").graph(
        ">a", a=lambda state, config: {"log": [*config["configurable"]]}
    )
    assert not [key for key in graph.compile().invoke({})["log"] if key.startswith("__")]
