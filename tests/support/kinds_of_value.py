"""One value of each kind that a journal keeps, and a flow that checks them after a question.

Run as a script, it answers that question in a process of its own.
"""

import argparse
import array
import asyncio
import enum
import os
import sqlite3
import time
import typing
from collections import ChainMap, Counter, OrderedDict, UserDict, defaultdict, deque, namedtuple
from contextlib import closing
from dataclasses import KW_ONLY, InitVar, dataclass, field
from datetime import date, datetime, timedelta, tzinfo
from decimal import Decimal
from functools import cached_property
from pathlib import PurePosixPath
from types import MappingProxyType, SimpleNamespace
from typing import Annotated, Any, Generic, Literal, NamedTuple, NewType, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import attrs
import msgspec
import pydantic
import pydantic.v1

from towpath import DAG, Engine, Task, interrupt

T = TypeVar("T")
UserId = NewType("UserId", int)


class Colour(enum.Enum):
    RED = 1


class Item(pydantic.BaseModel):
    name: str


class Page(pydantic.BaseModel, Generic[T]):
    items: list[T]


class ItemPage(Page[Item]):
    pass


class Account(pydantic.BaseModel, frozen=True, extra="allow"):
    user_name: str = pydantic.Field(alias="userName")
    token: pydantic.SecretStr = pydantic.Field("t", exclude=True, validate_default=True)
    database: pydantic.PostgresDsn = "postgresql://a@b:1,c:2/d"
    size: pydantic.ByteSize = "1kB"
    pin: pydantic.Secret[int] = 7
    _visits: int = 3

    model_config = {"validate_default": True}


class OldModel(pydantic.v1.BaseModel):
    url: pydantic.v1.AnyUrl
    token: pydantic.v1.SecretStr
    _visits: int = pydantic.v1.PrivateAttr(3)


@pydantic.dataclasses.dataclass
class Checked:
    n: int


@dataclass(frozen=True, slots=True)
class Box(Generic[T]):
    content: T
    _: KW_ONLY
    scale: InitVar[int] = 2
    scaled: T = field(init=False)

    def __post_init__(self, scale):
        object.__setattr__(self, "scaled", self.content * scale)


@attrs.frozen(cache_hash=True)
class Tag:
    _text: str = attrs.field(converter=lambda text: text + "!")

    @cached_property
    def lock(self):
        return asyncio.Lock()


@attrs.define(slots=False, auto_exc=True)
class Declined(Exception):
    code: int


class Doubled(msgspec.Struct, frozen=True, cache_hash=True, tag=True):
    n: int
    note: str | msgspec.UnsetType = msgspec.UNSET

    def __post_init__(self):
        msgspec.structs.force_setattr(self, "n", self.n * 2)


class Point(msgspec.Struct, kw_only=True, gc=False):
    x: int


class Pair(NamedTuple, Generic[T]):
    left: T


class Labelled(namedtuple("Labelled", "n")):
    pass


class Sku(str):
    def __new__(cls, number, shop):
        sku = super().__new__(cls, f"sku-{number}")
        sku.shop = shop
        return sku


class Stack(list[T]):
    pass


class Dotted(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Shouting(OrderedDict):
    def __setitem__(self, key, value):
        super().__setitem__(key + "!", value)


@dataclass
class Backlog(deque):
    owner: str


class Zone(ZoneInfo):
    pass


class Office(tzinfo):
    """It is declared as psycopg2, bson and Python's own manual declare their zones."""

    def __init__(self, hours):
        self._offset = timedelta(hours=hours)

    def utcoffset(self, moment):
        return self._offset

    def dst(self, moment):
        return timedelta()

    def __repr__(self):
        return f"Office({self._offset})"


_SUBCLASSED = [
    *(b"a", 2**70, 1.5, 1j, Decimal("1.10"), (1,), frozenset({1}), [(1,)], {1}, bytearray(b"a")),
    *({1: 2}, Counter("aa"), PurePosixPath("a/b")),
]
for _base in (*map(type, _SUBCLASSED), date, datetime, timedelta, UUID, defaultdict):
    globals()[f"My{_base.__name__}"] = type(f"My{_base.__name__}", (_base,), {})


def mine(base, *arguments, **keywords):
    return globals()[f"My{base.__name__}"](*arguments, **keywords)


def changed(value, change):
    change(value)
    return value


def raised(function):
    try:
        function()
    except Exception as error:
        return error


def generic_models():
    from openai.lib._parsing import parse_chat_completion
    from openai.types.chat import ChatCompletion

    message = {"role": "assistant", "content": '{"name": "rope"}'}
    reply = ChatCompletion(
        id="1",
        created=1,
        model="m",
        object="chat.completion",
        choices=[{"index": 0, "finish_reason": "stop", "message": message}],
    )
    arguments = [
        *(Any, None, UserId, T, Item | None, dict[str, list[Item]], tuple[int, ...]),
        *(typing.List[int], Literal["a", 1, Colour.RED], pydantic.PositiveInt, Box[int]),  # noqa: UP006
        *(Annotated[int, "cents"], datetime),
    ]
    return [
        *(Page[it](items=[]) for it in arguments),
        Page[Page[Item]](items=[{"items": [{"name": "rope"}]}]),
        ItemPage(items=[{"name": "rope"}]),
        pydantic.RootModel[list[Item]]([{"name": "rope"}]),
        parse_chat_completion(response_format=Item, input_tools=[], chat_completion=reply),
    ]


def times():
    import pandas
    import pendulum
    import pytz
    from dateutil import parser, relativedelta, tz

    twice = datetime(2026, 10, 25, 2, 30, fold=1)
    zones = [
        *(tz.UTC, tz.tzlocal(), tz.tzoffset("X", 90), tz.gettz("Europe/Oslo"), tz.gettz("UTC+3")),
        *(tz.tzstr("EST5EDT"), tz.tzrange("EST", -18000, "EDT"), Office(2), Zone("Europe/Oslo")),
        *(pytz.utc, pytz.FixedOffset(90), pytz.timezone("Etc/GMT+2"), pytz.timezone("Asia/Tokyo")),
        *(pendulum.timezone("Europe/Oslo"), pendulum.fixed_timezone(90)),
    ]
    noon = pendulum.datetime(2026, 5, 1, 12, tz="Europe/Oslo")
    return [
        *(twice.replace(tzinfo=zone) for zone in zones),
        *(twice.timetz().replace(tzinfo=zone) for zone in zones),
        *map(parser.parse, ["2026-05-01T09:00+02:00", "2026-05-01T09:00Z"]),
        *(pytz.timezone("Europe/Oslo").localize(twice, is_dst=it) for it in (True, False)),
        pydantic.TypeAdapter(datetime).validate_python("2026-05-01T09:00+02:00"),
        pandas.Timestamp("2026-05-01", tz="dateutil/Europe/Oslo"),
        pandas.Timestamp("2026-05-01", tz=pytz.timezone("Europe/Oslo")),
        relativedelta.relativedelta(months=1, weekday=relativedelta.MO(2)),
        *(noon, noon.date(), noon.time(), noon.add(months=1) - noon),
        pendulum.duration(years=1, days=-2, microseconds=3),
        time.gmtime(0),
    ]


def records():
    return [
        changed(Account(userName="ada", more=(1,)), lambda it: setattr(it, "_visits", 4)),
        OldModel(url="https://example.com/a", token="t"),
        Checked("1"),
        Box(2, scale=3),
        changed(Tag("a"), lambda it: (hash(it), it.lock)),
        changed(Doubled(1), hash),
        Point(x=1),
        Pair[int](1),
        changed(Labelled(1), lambda it: setattr(it, "label", "a")),
        SimpleNamespace(a=(1,)),
        argparse.Namespace(a=1),
        {Tag("a"): 1, Doubled(1): 2},
    ]


def subclasses():
    return [
        *(mine(type(it), it) for it in _SUBCLASSED),
        mine(date, 2026, 5, 1),
        mine(datetime, 2026, 5, 1, 2, fold=1, tzinfo=Office(1)),
        mine(timedelta, -1, 2, 3),
        mine(UUID, int=1),
        mine(defaultdict, list, a=[1]),
        Sku(1, "oslo"),
        Stack[int]([1]),
        Dotted(a=1),
        Shouting(a=1),
        changed(Backlog("ada"), lambda it: it.append(1)),
        *(UserDict(a=1), ChainMap({"a": 1}, {"a": 2}), MappingProxyType({"a": 1})),
        array.array("d", [1.5]),
    ]


def errors():
    return [
        ExceptionGroup("both", [KeyError("k"), ExceptionGroup("inner", [Declined(7)])]),
        asyncio.CancelledError(),
        SystemExit(2),
        raised(lambda: compile("1 +", "a.py", "eval")),
        raised(b"\xff".decode),
        raised(lambda: Decimal("much")),
        raised(lambda: os.rename("/no/such/file", "/no/such/place")),
        raised(lambda: time.nothing),
        raised(lambda: Item(name=1)),
        raised(lambda: Account.model_validate_json('{"size": "much"}')),
    ]


def results():
    import httpx
    import requests
    import sqlalchemy

    with closing(sqlite3.connect(":memory:")) as connection:
        connection.row_factory = sqlite3.Row
        rows = connection.execute(
            """SELECT 1 AS id, 2 AS id, x'00' AS "a"" [b]", 1 + 1"""
        ).fetchall()
    engine = sqlalchemy.create_engine("sqlite://")
    query = sqlalchemy.select(sqlalchemy.literal(1).label("id"), sqlalchemy.func.abs(-2))
    with engine.connect() as connection:
        rows += [*connection.execute(query), *connection.execute(query).mappings()]
    engine.dispose()
    return [
        *rows,
        date(2027, 1, 1).isocalendar(),
        os.stat_result(range(10), {"st_mtime": 1.5, "st_mtime_ns": 1_500_000_000}),
        {"a": 1}.keys(),
        {"a": [1]}.items(),
        requests.structures.CaseInsensitiveDict({"ETag": "1"}),
        httpx.Headers([("Set-Cookie", "a"), ("Set-Cookie", "b")]),
        httpx.URL("https://ada:secret@example.com/a%20b?c=d"),
    ]


KINDS = {it.__name__: it for it in (generic_models, times, records, subclasses, errors, results)}


def likeness(value):
    """Return what two values must share to count as the same, beyond being equal."""
    attributes = {key: repr(it) for key, it in getattr(value, "__dict__", {}).items()}
    attributes.pop("__orig_class__", None)
    if type(value).__module__.startswith(("pendulum", "pandas", "httpx")):
        attributes = {}  # These fill caches as they are used.
    if isinstance(value, sqlite3.Row):  # Its repr is its address.
        return type(value), value.keys(), tuple(value)
    return type(value), repr(value), str(value), attributes, type(getattr(value, "tzinfo", None))


def flow_of(kind):
    def check(make):
        interrupt("Go on?")
        for back, value in zip(make, KINDS[kind](), strict=True):
            assert likeness(back) == likeness(value), (likeness(back), likeness(value))
            assert back == value or isinstance(value, BaseException), value
        return len(make)

    tasks = [Task("make", KINDS[kind]), Task("check", check, depends_on=["make"])]
    return DAG(tasks, name=kind)


def local_flow():
    """Return a flow whose classes are defined in functions, as those of a test or a factory are."""

    @dataclass(slots=True)
    class Order:
        total: int

    class Line(pydantic.BaseModel):
        n: int

    def make():
        return Order(1), Page[Line](items=[Line(n=1)]), namedtuple("Row", "id name")(1, "ada")

    def check(make):
        interrupt("Go on?")
        assert make == (Order(1), Page[Line](items=[Line(n=1)]), (1, "ada"))
        assert (type(make[1]), repr(make[2])) == (Page[Line], "Row(id=1, name='ada')")
        return len(make)

    return DAG([Task("make", make), Task("check", check, depends_on=["make"])], name="local")


def carry_on(path):
    import openai  # noqa: F401 - A program that calls OpenAI has imported it.

    with Engine(path, flows=[local_flow(), *map(flow_of, KINDS)]) as engine:
        for run in engine.runs():
            run.answer(True).resume()
