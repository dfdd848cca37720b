"""The flows that the server's tests use. It is also an APP."""

import logging
import operator
import threading
from typing import Annotated, Literal, TypedDict

from pydantic import BaseModel

from towpath import (
    DAG,
    START,
    Schedule,
    StateGraph,
    Task,
    effect,
    get_runtime,
    get_stream_writer,
    interrupt,
    retry_policy,
)

MARKUP = "<img src=x onerror=alert(1)>\"'</textarea></svg><script>alert(2)</script>"

log = logging.getLogger("served")
log.setLevel(logging.INFO)
go_on, mended = threading.Event(), threading.Event()


class Verdict(BaseModel):
    approve: bool
    speed: Literal["slow", "fast"] = "slow"
    boxes: int
    note: str | None = None


order = DAG(name="order")
nightly = Schedule(order, "0 2 * * *", input={"item": "rope"})


@order.task
def pack(item: str, units: int = 1, is_held: bool = False):
    log.info("packing %s", item)
    assert not is_held or go_on.wait(60)
    return [item] * units


@order.task
def approve(pack):
    return interrupt(f"Ship {len(pack)}?", response_schema=Verdict, timeout="3d")


def call_service():
    get_stream_writer()({"try": get_runtime().attempt})
    if not mended.is_set():
        log.warning("no answer")
        raise ConnectionError("the service is down")
    return "ok"


flaky = DAG([Task("call", call_service)], name="flaky", on_failure=retry_policy(1, base_delay=0))


@effect
def charge(cents):
    raise ConnectionResetError


payment = DAG([Task("pay", lambda: charge(5))], name="payment")


class Count(TypedDict):
    n: float
    log: Annotated[list, operator.add]


counter = StateGraph(Count).add_node("double", lambda it: {"n": it["n"] * 2, "log": ["double"]})
counter.add_node("add", lambda it: {"n": it["n"] + 1, "log": ["add"]})
counter = counter.add_edge(START, "double").add_edge("double", "add").compile(name="counter")


def echo(text=MARKUP):
    log.warning(text)
    get_stream_writer()(text)
    effect(lambda it: it, name=MARKUP, key=lambda it: f"{get_runtime().run_id}{it}")(text)
    schema = {"type": "object", "properties": {text: {"enum": [text], "description": text}}}
    return {text: interrupt({text: text}, response_schema=schema)}


def refuse(_):
    raise ValueError(MARKUP)


marked = DAG([Task(MARKUP, echo), Task("refuse", refuse, depends_on=[MARKUP])], name=MARKUP)
FLOWS = [order, flaky, payment, counter, marked]
