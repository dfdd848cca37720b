"""Flows with a field of each type, for the tests of Studio's forms."""

import datetime as dt
import enum
import operator
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Literal, TypedDict

from pydantic import AwareDatetime, BaseModel, Field, field_validator

from towpath import DAG, START, StateGraph, Task, add_messages, interrupt


class Address(BaseModel):
    zip: str = Field(pattern=r"^\d{5}$")
    floor: int | None


class Delivery(BaseModel):
    boxes: int = Field(gt=0)
    due: AwareDatetime
    to: Address
    tags: list[str] = []
    driver: str

    @field_validator("driver")
    @classmethod
    def _is_on_duty(cls, name):
        if name == "Bo":
            raise ValueError("Bo is not on duty")
        return name


delivery = DAG(
    [Task("plan", lambda: interrupt("How?", response_schema=Delivery, timeout="3d"))],
    name="delivery",
)


class Size(enum.Enum):
    SMALL = "s"
    LARGE = "l"


@dataclass
class Crate:
    weight: Decimal
    packed: dt.date


def echo(
    due: dt.datetime, size: Size, crate: Crate, days: set[dt.date], env: Literal["prod", "test"]
):
    return due, size, crate, days, env


typed = DAG([Task("echo", echo)], name="typed")


class Shop(TypedDict):
    messages: Annotated[list, add_messages]
    tags: Annotated[list[str], operator.add]
    total: Annotated[int, operator.add]
    env: Literal["prod", "test"]
    due: dt.datetime
    note: str


shop = StateGraph(Shop).add_node("count", lambda it: {"total": 1, "note": "counted"})
shop.add_node("tag", lambda it: {"tags": ["done"]})
shop = shop.add_edge(START, "count").add_edge("count", "tag").compile(name="shop")

FLOWS = [delivery, typed, shop]
