import enum
import re
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass, field
from datetime import UTC, datetime
from ipaddress import ip_network
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import ormsgpack
import pydantic
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from langchain_core.messages import AIMessage
from support.tasks import exactly

from towpath import (
    DAG,
    Command,
    InertRecord,
    LimitError,
    Limits,
    Overwrite,
    Send,
    SerializationError,
    Task,
    register_type,
)
from towpath.journal.codec.decoding import decode_exactly, decode_leniently
from towpath.journal.codec.encoding import Codec


class Colour(enum.StrEnum):
    RED = "red"


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Pair(NamedTuple):
    left: Any
    right: Any = None


@dataclass
class Box:
    content: Any
    notes: list = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Sealed:
    content: Any


class Order(pydantic.BaseModel):
    content: Any
    placed: datetime | None = None


def round_trip(value, **limits):
    return Codec(Limits(**limits), portable=True).store(value, "it").load()


any_text = st.text(st.characters(codec=None, exclude_categories=()), max_size=5)
zones = st.none() | st.just(UTC) | st.sampled_from(["Asia/Shanghai", "Europe/London"]).map(ZoneInfo)
keys = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.integers(-(2**200), 2**200),
    st.sampled_from([2**63, 2**64, -(2**63) - 1]),
    st.floats(),
    any_text,
    st.binary(max_size=5),
    st.dates(),
    st.datetimes(timezones=zones),
    st.times(timezones=zones),
    st.timedeltas(),
    st.decimals(allow_nan=False),
    st.fractions(),
    st.uuids(),
    st.complex_numbers(),
    st.sampled_from([Path("a/b"), PureWindowsPath("C:/a"), Colour.RED, Access(3), range(1, 9, 2)]),
)
values = st.recursive(
    keys | st.sets(keys, max_size=3) | st.frozensets(keys, max_size=3),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.dictionaries(keys | st.tuples(keys), inner, max_size=3),
        st.dictionaries(any_text, inner, max_size=3),
        st.builds(Pair, inner, inner),
    ),
    max_leaves=10,
)


@given(values)
@example(["\0", "\ud800", "\ud83d\ude00", float("nan"), -0.0, {"\udc00": 2**70}])
@pytest.mark.thorough
def test_a_random_value_comes_back_exactly(value):
    assert exactly(round_trip(value)) == exactly(value)


@given(values, st.sampled_from([Box, Sealed, lambda content: Order(content=content)]))
@pytest.mark.thorough
def test_so_does_one_inside_a_users_class(content, wrap):
    value = wrap(content)
    back = round_trip(value)
    assert (type(back), exactly(back.content)) == (type(value), exactly(content))


@pytest.mark.parametrize(
    "value",
    [
        deque([1, (2,)], maxlen=5),
        OrderedDict(b=1, a=2),
        Counter("aab"),
        defaultdict(list, a=[1]),
        bytearray(b"a"),
        datetime(2026, 10, 25, 1, 30, fold=1, tzinfo=ZoneInfo("Europe/London")),
        Order(content=1, placed="2026-01-01T00:00:00+08:00"),
        AIMessage("hi", tool_calls=[{"name": "f", "args": {"a": (1,)}, "id": "1"}]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_other_types(value):
    back = round_trip(value)
    assert (back, repr(back)) == (value, repr(value))


class Money:
    def __init__(self, cents):
        self.cents = cents


def test_a_value_that_cannot_be_stored_names_its_task_key_and_type(engine):
    class Client:
        pass

    error = engine.run(DAG([Task("connect", lambda: {"pool": [1, Client()]})])).error
    assert error.type == "SerializationError"
    for part in ("'connect'", "['pool'][1]", "Client", "register_type"):
        assert part in error.message


@pytest.mark.parametrize("base", [dict, list, str, int, tuple])
def test_a_subclass_is_not_quietly_stored_as_its_base(base):
    special = type("Special", (base,), {})
    assert type(round_trip(special())) is special


def test_a_registered_type():
    register_type(Money, lambda money: money.cents, Money, name="money")
    assert round_trip([Money(5)])[0].cents == 5


@pytest.mark.parametrize(
    "kind", ["dataclass", "namedtuple", "enum", "flag", "registered", "record"]
)
@pytest.mark.parametrize("name", ["this:s", "builtins:print", "collections:UserDict"])
def test_stored_data_neither_imports_nor_calls_what_it_names(kind, name):
    data = ormsgpack.packb(ormsgpack.Ext(1, ormsgpack.packb([kind, name, {"x": 1}])))
    assert decode_leniently(data) == InertRecord(name, {"x": 1})
    with pytest.raises(SerializationError, match="does not have its class"):
        decode_exactly(data)
    assert "this" not in sys.modules


@pytest.mark.parametrize(
    "argument",
    [
        "\"__import__('this')\"",
        '["alias", "builtins:list", "__import__(\'this\')"]',
        '["typing", "ForwardRef", ["None"]]',
        '["named", "this:s"]',
        '["variable", "os:system"]',
        '["literal", ["constraint", "builtins:print", {}]]',
    ],
)
def test_nor_do_the_stored_arguments_of_a_generic_model(argument):
    parts = ["pydantic", "pydantic.root_model:RootModel", {"root": 1}, [], None, None]
    pydantic.RootModel[int](1)
    data = ormsgpack.packb(ormsgpack.Ext(1, ormsgpack.packb([*parts, f"[{argument}]"])))
    with pytest.raises(SerializationError):
        decode_exactly(data)
    assert "this" not in sys.modules


@pytest.mark.parametrize("wrap", [lambda v: [v], lambda v: (v,), lambda v: {1: v}, Sealed])
def test_nesting_up_to_the_limit_is_kept_and_past_it_is_refused(wrap):
    value = 0
    for _ in range(200):
        value = wrap(value)
    assert round_trip(value) == value
    with pytest.raises(LimitError, match="nesting="):
        round_trip(wrap(value))


def test_a_cycle_or_a_large_value_names_its_limit():
    cycle = []
    cycle.append(cycle)
    with pytest.raises(LimitError, match="holds itself"):
        round_trip(cycle)
    with pytest.raises(LimitError, match="value_bytes="):
        round_trip(bytes(1001), value_bytes=1000)


class Refused(Exception):
    def __init__(self, who, *, code):
        super().__init__(f"{who} said no")
        self.code = code


@pytest.mark.parametrize(
    "value",
    [
        AIMessage("hi").text,
        ip_network("2001:db8::/64"),
        re.compile(b"a+", re.IGNORECASE),
        [Send("a", (1,)), Command(resume=None, goto="a"), Overwrite([])],
        KeyError("k"),
        FileNotFoundError(2, "No such file", "a.txt"),
        Refused("ada", code=7),
    ],
    ids=repr,
)
def test_what_programs_keep_in_a_graphs_state(value):
    back = round_trip(value)
    assert (exactly(back), str(back)) == (exactly(value), str(value))
    assert getattr(back, "__dict__", None) == getattr(value, "__dict__", None)
