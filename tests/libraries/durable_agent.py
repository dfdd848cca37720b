"""An APP on `create_agent`, whose tools log their calls. With KILL set, one kills the process."""

import os
import signal
from pathlib import Path

import pydantic
from langchain.agents import create_agent
from langchain.agents import middleware as mw
from langchain.agents.structured_output import ToolStrategy
from support.processes import wait_until
from support.scripted_model import call, scripted

from towpath import Engine, effect, get_runtime


class Receipt(pydantic.BaseModel):
    """What was paid."""

    cents: int


def log(line):
    with Path("log").open("a") as file:
        print(line, file=file)


def look() -> str:
    """Look."""
    log("look")
    return "seen"


@effect
def charge(cents):
    log("charge")
    return cents


def pay(cents: int) -> int:
    """Pay."""
    log("pay")
    paid = charge(cents)
    if os.environ.get("KILL"):
        with Engine(os.environ["TOWPATH_DB"]) as reader:
            run = get_runtime().run_id
            wait_until(lambda: sum(it.status == "running" for it in reader.get(run).tasks) == 1)
        os.kill(os.getpid(), signal.SIGKILL)
    return paid


def logged(reply):
    return lambda prompt: log("model") or reply


agent = create_agent(
    scripted(
        logged(call("write_todos", todos=[{"content": "pay", "status": "pending"}])),
        logged([call("look"), call("pay", cents=5)]),
        logged(call("Receipt", cents=5)),
        by_prompt=True,
    ),
    [look, pay],
    middleware=[
        mw.TodoListMiddleware(),
        mw.ModelCallLimitMiddleware(run_limit=9, thread_limit=9),
        mw.ToolCallLimitMiddleware(thread_limit=9),
        mw.ToolRetryMiddleware(),
        mw.HumanInTheLoopMiddleware({"pay": True}),
    ],
    response_format=ToolStrategy(Receipt),
    name="payer",
)
