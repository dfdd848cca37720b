"""Flows whose annotations have names that do not exist when the program runs.

A test runs this text as it is and, on Python 3.14, also without its import from `__future__`.
"""

from __future__ import annotations

import operator
import typing
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, TypedDict

import pydantic
from langchain_core.messages import AIMessage

from towpath import (
    DAG,
    START,
    Command,
    Engine,
    StateGraph,
    Task,
    effect,
    entrypoint,
    task,
)
from towpath.langgraph.prebuilt import ToolNode

if TYPE_CHECKING:
    import decimal
    from collections.abc import Sequence
    from decimal import Decimal
    from operator import concat
    from typing import Annotated, Literal, NotRequired

    import numpy
    from langchain_core.runnables import RunnableConfig

    from towpath import RemainingSteps, Runtime
    from towpath.agents import Agent


class State(TypedDict):
    price: Decimal
    total: NotRequired[decimal.Decimal | None]
    table: numpy.ndarray
    log: Annotated[Sequence[Decimal], operator.add]


@dataclass
class Record:
    price: Decimal | None = None


class Model(pydantic.BaseModel):
    price: int
    _exact: Decimal


def first(state: State, config: RunnableConfig, runtime: Runtime) -> Command[Literal["second"]]:
    return Command(update={"log": [config["tags"][0], runtime.context]}, goto="second")


def second(state: Agent, config: RunnableConfig | None = None) -> dict[str, Decimal]:
    return Record(price=len(config["tags"]))


def route(state: State) -> Sequence[Decimal]:
    return []


def graph():
    builder = StateGraph(State).add_node(first).add_node(second).add_edge(START, "first")
    built = builder.add_conditional_edges("second", route).compile()
    assert ("first", "second") in [(it.source, it.target) for it in built.get_graph().edges]
    assert "price" in built.get_input_jsonschema()["properties"]
    result = built.invoke({"log": [0], "price": 5}, {"tags": ["a"]}, context="b")
    assert result == {"log": [0, "a", "b"], "price": 1}


def record_states():
    for schema in (Record, Model):
        builder = StateGraph(schema).add_node("a", lambda state: state).add_edge(START, "a")
        assert Engine(":memory:").run(builder.compile(), schema(price=1)).result == {"price": 1}


def refund(receipt: Decimal, price: Decimal) -> Agent: ...


def look_up(key: str, price: Decimal) -> Decimal: ...


def dag():
    @effect(compensate=refund, reconcile=look_up, key=lambda price: str(price))
    def charge(price: Decimal) -> Decimal:
        return price

    def pay(price: Decimal, rates: list[Decimal] = ()) -> Decimal:
        return charge(price)

    def is_paid(pay: Decimal) -> Decimal:
        return pay

    def ship(pay: Decimal) -> Record:
        return Record(pay)

    last = Task("ship", ship, depends_on=["pay"], when=is_paid, fallback=ship, isolate="process")
    run = Engine(":memory:").run(DAG([Task("pay", pay), last]), {"price": 3})
    assert run.error is None, run.error
    assert (run.result["pay"], run.result["ship"].price) == (3, 3)


def functions():
    @task
    def double(price: Decimal) -> Decimal:
        return 2 * price

    @entrypoint()
    def flow(price: Decimal, *, previous: Decimal | None = None) -> Decimal:
        return double(price).result()

    assert flow.invoke(2) == 4


def tools():
    from langchain_core.tools import StructuredTool

    from towpath.agents import Agent

    def convert(rate: Decimal, cents: int) -> Decimal:
        """Convert an amount."""
        return rate * cents

    def fails(n: int) -> Decimal:
        raise KeyError(n)

    def handle(error: KeyError | OSError) -> Decimal:
        return "handled"

    Agent(lambda messages: "", tools=[partial(convert, rate=2)])
    schema = pydantic.create_model("Arguments", n=(int, ...))
    tool = StructuredTool(name="fails", description="It fails.", args_schema=schema, func=fails)
    call = AIMessage("", tool_calls=[{"name": "fails", "args": {"n": 1}, "id": "1"}])
    assert ToolNode([tool], handle_tool_errors=handle).invoke([call])[0].content == "handled"


def a_tool_of_an_unknown_type():
    from towpath.agents import Agent

    Agent(lambda messages: "", tools=[look_up])


class WithoutItsReducer(TypedDict):
    log: typing.Annotated[list, concat]


class WithoutItsSteps(TypedDict):
    left: RemainingSteps
