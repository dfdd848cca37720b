"""Programs on langgraph-supervisor and langgraph-swarm, for `support.aliased`."""

import langgraph_swarm
from langchain.agents import create_agent
from langchain.tools import tool
from langgraph.prebuilt import ToolNode, create_react_agent
from langgraph.types import interrupt
from langgraph_supervisor import create_handoff_tool, create_supervisor
from langgraph_supervisor.handoff import create_forward_message_tool
from pydantic import BaseModel
from support.aliased import durable_saver
from support.peers import THREAD
from support.scripted_model import call, scripted

ASK = {"messages": [{"role": "user", "content": "hi", "id": "1"}]}
BUILDERS = (create_react_agent, create_agent)


class Answer(BaseModel):
    total: int


@tool
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@tool
def pay(amount: int) -> str:
    """Pay, if a person agrees."""
    return f"Paid {amount}: {interrupt(f'Pay {amount}?')}"


def _to(name):
    return call(f"transfer_to_{name}")


def _adder(name="adder", build=create_react_agent):
    return build(scripted(call("add", f"add-{name}", a=1, b=2), "It is 3."), [add], name=name)


def _payer(name="payer", build=create_react_agent):
    return build(scripted(call("pay", f"pay-{name}", amount=5), "It is paid."), [pay], name=name)


def _saved(side, builder):
    return builder.compile(durable_saver(side))


def _names(result):
    return [it.name for it in result["messages"]]


def _swarm(side, build):
    to_alice, to_bob = (
        langgraph_swarm.create_handoff_tool(agent_name=it) for it in ("alice", "bob")
    )
    alice = build(scripted(_to("bob"), "Alice again."), [add, to_bob], name="alice")
    replies = "Bob here.", call("pay", amount=5), _to("alice")
    bob = build(scripted(*replies), [pay, to_alice], name="bob")
    return _saved(side, langgraph_swarm.create_swarm([alice, bob], default_active_agent="alice"))


def a_supervisor_in_each_output_mode(side):
    for build in BUILDERS:
        for options in (
            {"output_mode": "last_message"},
            {"output_mode": "full_history", "include_agent_name": "inline"},
            {"add_handoff_messages": False},
        ):
            model = scripted(_to("adder"), "Done.")
            team = create_supervisor([_adder(build=build)], model=model, prompt="Lead.", **options)
            result = side.invoke(_saved(side, team), ASK)
            yield result, _names(result), model.prompts


def the_streams_of_a_supervisor(side):
    for modes in (["values", "updates"], "messages"):
        for subgraphs in (False, True):
            team = _saved(
                side, create_supervisor([_adder()], model=scripted(_to("adder"), "Done."))
            )
            yield side.stream(team, ASK, stream_mode=modes, subgraphs=subgraphs)
    yield side.history(team)


def two_handoffs_in_one_task_both_run_and_one_pauses(side):
    tools = [create_handoff_tool(agent_name=it) for it in ("adder", "payer")]
    lead = create_react_agent(scripted([_to("adder"), _to("payer")]), tools, version="v1")
    agents = {"lead": lead, "adder": _adder(), "payer": _payer()}
    team = _saved(
        side, side.graph(">lead", "adder>", "payer>", schema=side.MessagesState, **agents)
    )
    side.invoke(team, ASK)
    yield side.state(team, subgraphs=True)
    yield side.invoke(team, side.Command(resume="yes"))


def a_supervisor_of_supervisors_pauses_deep_inside(side):
    inner = create_supervisor(
        [_payer()], model=scripted(_to("payer"), "Paid."), supervisor_name="lead"
    )
    outer = create_supervisor([inner.compile(name="team")], model=scripted(_to("team"), "Done."))
    graph = _saved(side, outer)
    yield side.stream(graph, ASK, subgraphs=True)
    yield side.state(graph, subgraphs=True)
    yield side.stream(graph, side.Command(resume="yes"), subgraphs=True)
    yield [name for name, _ in graph.get_subgraphs(recurse=True)]


def a_supervisor_with_tools_of_its_own(side):
    tools = ToolNode([add, create_forward_message_tool()], handle_tool_errors="Oops.")
    replies = call("add", a="x", b=1), _to("adder"), call("forward_message", from_agent="adder")
    team = create_supervisor([_adder()], model=scripted(*replies), tools=tools)
    yield side.invoke(_saved(side, team), ASK)


def a_supervisor_with_a_structured_answer_and_a_hook(side):
    model = scripted(_to("adder"), "Done.", call("Answer", total=3))
    team = create_supervisor(
        [_adder()],
        model=model,
        response_format=Answer,
        pre_model_hook=lambda state: {"llm_input_messages": state["messages"][-1:]},
    )
    yield side.invoke(_saved(side, team), ASK), model.prompts


def a_swarm_remembers_its_active_agent(side):
    for build in BUILDERS:
        swarm = _swarm(side, build)
        yield side.invoke(swarm, ASK)
        yield side.invoke(swarm, ASK)
        yield side.state(swarm, subgraphs=True)
        yield side.invoke(swarm, side.Command(resume="yes"))
        yield [(it.next, it.values.get("active_agent")) for it in swarm.get_state_history(THREAD)]


def the_streams_of_a_swarm(side):
    for build in BUILDERS:
        for modes in (["values", "updates"], "messages"):
            for subgraphs in (False, True):
                yield side.stream(_swarm(side, build), ASK, stream_mode=modes, subgraphs=subgraphs)


def their_pictures(side):
    team = create_supervisor([_adder(), _payer()], model=scripted()).compile()
    for graph in (team, *(_swarm(side, build) for build in BUILDERS)):
        yield sorted(map(tuple, graph.get_graph().edges))
        yield sorted(graph.get_graph(xray=True).nodes)
