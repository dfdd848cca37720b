"""A deep agent, a supervisor and a swarm, each of which asks a person once.

Each call of a model or a tool adds a line to calls.txt. The process kills itself in the call whose
number is `$DIE_AT`.
"""

import os
import signal
from pathlib import Path

import langgraph_swarm
from deepagents import create_deep_agent
from langchain.agents import create_agent
from langchain.agents.middleware import TodoListMiddleware
from langchain.tools import tool
from langgraph.prebuilt import create_react_agent
from langgraph.types import interrupt
from langgraph_supervisor import create_supervisor
from support.processes import lines
from support.scripted_model import call, scripted

CALLS = Path("calls.txt")


def _note(name):
    with CALLS.open("a") as file:
        print(name, file=file)
    if os.environ.get("DIE_AT") == str(len(lines(CALLS))):
        os.kill(os.getpid(), signal.SIGKILL)


def _model(name, first, **after):
    """Return a model whose reply follows from the tool that has last answered it."""

    def reply(messages):
        last = messages[-1].name if messages[-1].type == "tool" else "the user"
        _note(f"{name} after {last}")
        return after.get(last, first)

    return scripted(*[reply] * 20, by_prompt=True)


@tool
def quote() -> int:
    """Look up the price."""
    _note("quote")
    return 5


@tool
def pay() -> str:
    """Pay, if a person agrees."""
    answer = interrupt("Pay?")
    _note("pay")
    return f"Paid: {answer}"


def _buyer(first):
    return _model("buyer", first, write_file=call("quote"), quote=call("pay"), pay="It is bought.")


def _deep():
    buyer = {
        "name": "buyer",
        "description": "Buys.",
        "system_prompt": "Buy.",
        "tools": [quote, pay],
    }
    buyer["model"] = _buyer(call("write_file", file_path="/order.txt", content="tea"))
    lead = _model(
        "lead",
        call("write_todos", todos=[{"content": "Buy tea.", "status": "pending"}]),
        write_todos=call("task", subagent_type="buyer", description="Buy tea."),
        task=call("read_file", file_path="/order.txt"),
        read_file="Done.",
    )
    return create_deep_agent(
        lead, subagents=[buyer], middleware=[TodoListMiddleware()], name="deep"
    )


def _supervisor():
    buyer = create_react_agent(_buyer(call("quote")), [quote, pay], name="buyer")
    lead = _model("lead", call("transfer_to_buyer"), transfer_back_to_supervisor="Done.")
    return create_supervisor([buyer], model=lead, output_mode="full_history").compile(name="team")


def _swarm():
    to_buyer = langgraph_swarm.create_handoff_tool(agent_name="buyer")
    lead = create_agent(_model("lead", call("transfer_to_buyer")), [to_buyer], name="lead")
    buyer = create_agent(_buyer(call("quote")), [quote, pay], name="buyer")
    builder = langgraph_swarm.create_swarm([lead, buyer], default_active_agent="lead")
    return builder.compile(name="swarm")


deep, supervisor, swarm = _deep(), _supervisor(), _swarm()
