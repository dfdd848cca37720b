"""Every common kind of value survives a question, in memory and in another process."""

import dataclasses
import gc
import os
import subprocess
import sys
import threading
from collections import defaultdict
from datetime import UTC, datetime
from io import BytesIO
from pathlib import Path
from typing import Any, TypedDict

import attrs
import msgspec
import numpy
import pydantic
import pytest
import sqlalchemy
import tzdata
from dateutil import tz
from langgraph.types import Send
from support import kinds_of_value as kinds
from support.processes import environment, towpath_json

from towpath import (
    DAG,
    START,
    Engine,
    InertRecord,
    InMemorySaver,
    StateGraph,
    Task,
    interrupt,
)


def in_another_process(code, *arguments, **env):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, env=environment(**env), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def stored(value, where=":memory:"):
    return Engine(where).run(DAG([Task("it", lambda: value)]))


@pytest.mark.parametrize("kind", kinds.KINDS)
def test_a_resumed_run_gets_equal_values_of_the_same_types(kind):
    run = Engine(":memory:").run(kinds.flow_of(kind))
    assert (run.status, run.error) == ("waiting", None)
    assert run.answer(True).resume().error is None
    assert run.result["check"] == len(kinds.KINDS[kind]())


@pytest.mark.thorough
def test_so_does_one_that_another_process_resumes(db):
    flows = [kinds.local_flow(), *map(kinds.flow_of, kinds.KINDS)]
    runs = [Engine(db).run(flow) for flow in flows]
    in_another_process("import sys, support.kinds_of_value as it; it.carry_on(sys.argv[1])", db)
    assert [(run.status, run.error) for run in runs] == [("succeeded", None)] * len(flows)


def test_what_has_no_equality_comes_back_with_its_content():
    done = subprocess.CompletedProcess(["ls"], 1, b"out")
    values, process = stored([{"a": 1, "b": 1}.values(), done]).result["it"]
    assert (type(values), list(values)) == (type({}.values()), [1, 1])
    assert (type(process), vars(process)) == (type(done), vars(done))


def test_a_refusal_says_how_to_get_plain_data():
    engine = sqlalchemy.create_engine("sqlite://")
    with engine.connect() as connection:
        query = sqlalchemy.text("SELECT 1 AS id, 2 AS id")
        for value, fix in [
            (connection.execute(query), ".fetchall()"),
            (connection.execute(query).one(), "labels"),
            (connection.execute(query).mappings().one(), "labels"),
            (connection.execute(query).keys(), "list(...)"),
            (BytesIO(), ".getvalue()"),
            (sqlalchemy.Integer(), "str(...)"),
            (os.environ, "dict(...)"),
        ]:
            assert fix in stored(value).error.message
    engine.dispose()


def test_a_local_class_is_stored_on_a_file_as_in_memory_with_a_warning(db, caplog):
    @dataclasses.dataclass
    class Local:
        n: int

    assert stored(Local(1)).result == {"it": Local(1)}
    assert not caplog.records
    assert stored([Local(1), Local(2)], db).result == {"it": [Local(1), Local(2)]}
    (record,) = caplog.records
    assert "Local" in record.message and "top level" in record.message


@pytest.mark.thorough
def test_a_class_that_a_task_made_outlives_the_task():
    def make():
        return dataclasses.make_dataclass("Made", ["n"])(1)

    use = Task("use", lambda make: interrupt("Go on?") + make.n, depends_on=["make"])
    run = Engine(":memory:").run(DAG([Task("make", make), use]))
    gc.collect()
    assert run.answer(1).resume().result["use"] == 2


TWINS = """
import dataclasses, sys
from towpath import DAG, Engine, Task, interrupt, register_type

def define():
    @dataclasses.dataclass
    class Order:
        n: int
    return Order

path, count, *named = sys.argv[1:]
classes = [define() for _ in range(int(count))]
if named:
    register_type(classes[0], name=named[0])
use = Task("use", lambda make: interrupt("Go on?") and make == classes[0](1), depends_on=["make"])
engine = Engine(path, flows=[flow := DAG([Task("make", lambda: classes[0](1)), use])])
if not engine.runs():
    engine.run(flow).answer(True)
else:
    try:
        print(engine.runs()[0].resume().result["use"])
    except Exception as error:
        print(error)
"""


@pytest.mark.thorough
@pytest.mark.parametrize("count", [0, 2])
def test_a_local_class_that_is_absent_or_ambiguous_is_never_guessed(db, count):
    in_another_process(TWINS, db, 1)
    message = in_another_process(TWINS, db, count)
    assert "inside a function" in message
    name = message.partition("name='")[2].partition("'")[0]
    assert in_another_process(TWINS, db, 2, name) == "True"


SIBLINGS = """
import dataclasses, enum, sys, typing, attrs, msgspec, pydantic.v1
from towpath import DAG, Engine, InertRecord, Task, register_type

def values(currency):
    @dataclasses.dataclass(slots=True)
    class Closure:
        def __str__(self): return currency
    @attrs.define
    class Attribute:
        unit = currency
    class Struct(msgspec.Struct):
        unit: str = currency
    class Text(str):
        unit = property(lambda self: currency)
    class Child(Text): pass
    class Error(Exception):
        @classmethod
        def unit(cls): return currency
    @register_type
    @dataclasses.dataclass
    class Registered:
        unit: str = currency
    return [
        Closure(), Attribute(), Struct(), Text(), Child(), Error(), Registered(),
        pydantic.create_model("Model", unit=(typing.Literal[currency], ...))(unit=currency),
        pydantic.v1.create_model("Old", unit=currency)(),
        dataclasses.make_dataclass("Made", [("unit", str, currency)])(),
        enum.Enum("Unit", {"OWN": currency}).OWN,
    ]

path, *currencies = sys.argv[1:]
made = {it: values(it) for it in currencies}
engine = Engine(path)
for it in made:
    engine.run(DAG([Task("it", lambda: made[it])]), id=it)
read = engine.get("EUR").result["it"]
own = [type(it) for it in made.get("EUR", ())] or [InertRecord] * len(read)
assert [type(it) for it in read] == own, read
"""


@pytest.mark.thorough
def test_a_value_of_a_factory_s_class_never_comes_back_as_a_sibling(db):
    for currencies in (["EUR"], ["JPY"], ["USD", "EUR", "JPY"]):
        in_another_process(SIBLINGS, db, *currencies)


@pytest.mark.thorough
def test_nor_does_one_whose_siblings_differ_only_in_an_object(db):
    code = """
import dataclasses, sys
from towpath import DAG, Engine, Task

def define(client):
    @dataclasses.dataclass
    class Order:
        def send(self): return client
    return Order

classes = [define(object()) for _ in range(int(sys.argv[2]))]
run = Engine(sys.argv[1]).run(DAG([Task("it", lambda: classes[-1]())]), id=sys.argv[3])
print(type(run.result["it"]).__name__)
"""
    assert in_another_process(code, db, 2, "a") == "Order"
    assert in_another_process(code, db, 1, "a") == "InertRecord"


@pytest.mark.parametrize("is_durable", [False, True])
@pytest.mark.thorough
def test_each_run_gets_back_the_class_that_its_own_task_made(db, is_durable):
    def make(unit):
        return dataclasses.make_dataclass("Made", [], namespace={"unit": unit})()

    use = Task("use", lambda make: interrupt("Go on?") and make.unit, depends_on=["make"])
    engine, flow = Engine(db if is_durable else ":memory:"), DAG([Task("make", make), use])
    runs = [engine.run(flow, {"unit": it}) for it in ("EUR", "JPY")]
    gc.collect()
    assert [it.answer(True).resume().result["use"] for it in runs] == ["EUR", "JPY"]


@pytest.mark.thorough
def test_a_local_time_is_the_same_moment_on_a_machine_in_another_zone(db):
    write = """
import sys, datetime, dateutil.tz, towpath
noon = datetime.datetime(2026, 7, 1, 12, tzinfo=dateutil.tz.tzlocal())
towpath.Engine(sys.argv[1]).run(towpath.DAG([towpath.Task("it", lambda: noon)]), id="1")
"""
    in_another_process(write, db, TZ="XXX-5:45")
    assert Engine(db).get("1").result["it"] == datetime(2026, 7, 1, 6, 15, tzinfo=UTC)


def test_a_zone_from_a_file_of_its_own_outlives_the_file(tmp_path):
    copy = tmp_path / "localtime"
    copy.write_bytes((Path(tzdata.__file__).parent / "zoneinfo/Europe/Oslo").read_bytes())
    zone = tz.tzfile(str(copy))
    run = stored(zone)
    assert "tz.gettz" in stored(tz.tzfile(BytesIO(copy.read_bytes()))).error.message
    copy.unlink()
    assert run.result["it"] == zone


def test_arrays_of_numpys_other_classes_and_views_of_bytes():
    masked = numpy.ma.MaskedArray([1, 2], [False, True], fill_value=9)
    table = numpy.rec.fromrecords([(1, "a")], names="n,text")
    values = [masked, table, numpy.eye(2).view(numpy.matrix)]
    *back, view = stored([*values, memoryview(b"a")]).result["it"]
    assert list(map(repr, back)) == list(map(repr, values))
    assert (type(view), view) == (memoryview, b"a")


def test_a_send_of_langgraphs_own():
    assert stored(Send("a", (1,))).result["it"] == Send("a", (1,))


@pytest.mark.thorough
def test_a_record_is_shown_as_its_fields(tmp_path):
    (tmp_path / "app.py").write_text("""
from support.kinds_of_value import OldModel, Point, SimpleNamespace, attrs
from towpath import DAG, Task

@attrs.define
class Line:
    n: int

old = OldModel(url="https://example.com", token="t")
flow = DAG([Task("it", lambda: [Line(1), Point(x=2), SimpleNamespace(a=3), old])])
""")
    shown = towpath_json("run", "app.py", cwd=tmp_path)["result"]["it"]
    assert shown == [
        {"n": 1},
        {"x": 2},
        {"a": 3},
        {"url": "https://example.com", "token": "*" * 10},
    ]


class Session(pydantic.BaseModel):
    _lock: Any = pydantic.PrivateAttr(default_factory=threading.Lock)


@pytest.mark.parametrize(
    ("value", "place"),
    [
        (Session(), "at ._lock"),
        (kinds.Point(x=[threading.Lock()]), "at .x[0]"),
        (kinds.Sku(1, shop=object()), "at .shop"),
        (defaultdict(lambda: 1), "default_factory"),
        ([kinds.Item, dict], "at [0]"),
        ([dict], "a class is code"),
        (threading.Event(), "threading.Event"),
    ],
)
def test_what_cannot_come_back_is_refused_alike_in_memory_and_on_a_file(db, value, place):
    in_memory, on_file = stored(value).error, stored(value, db).error
    assert (in_memory.type, in_memory.message) == ("SerializationError", on_file.message)
    assert place in on_file.message


@pytest.mark.parametrize(
    "declare",
    [
        lambda fields: attrs.make_class("Grown", {it: attrs.field(**how) for it, how in fields}),
        lambda fields: msgspec.defstruct(
            "Grown",
            [
                (it, Any, msgspec.field(default_factory=how["factory"])) if how else it
                for it, how in fields
            ],
        ),
    ],
    ids=["attrs", "msgspec"],
)
def test_a_field_that_is_added_later_gets_its_default(declare, monkeypatch):
    def deploy(*fields):
        cls = declare([("n", {}), *fields])
        cls.__module__ = kinds.__name__
        monkeypatch.setattr(kinds, "Grown", cls, raising=False)
        return cls

    run = stored(deploy()(1))
    with_default = deploy(("notes", {"factory": list}))
    assert run.result["it"] == with_default(1, [])
    deploy(("notes", {}))
    assert run.result["it"] == InertRecord(f"{kinds.__name__}:Grown", {"n": 1})


def test_a_generic_model_whose_argument_is_gone_reads_as_its_fields(monkeypatch):
    run = stored(kinds.Page[kinds.Colour](items=[]))
    monkeypatch.delattr(kinds, "Colour")
    assert run.result["it"].value == {"items": []}


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: kinds.Point(x=1), lambda it: setattr(it, "x", 2)),
        (lambda: kinds.SimpleNamespace(x=1), lambda it: setattr(it, "x", 2)),
        (lambda: kinds.Sku(1, "oslo"), lambda it: setattr(it, "shop", "bergen")),
        (lambda: kinds.Dotted(x=1), lambda it: setattr(it, "y", 2)),
        (lambda: kinds.mine(list, [1]), lambda it: it.append(2)),
    ],
)
def test_a_change_in_place_that_a_node_returns_is_stored(make, change):
    builder = StateGraph(TypedDict("State", {"items": list})).add_edge(START, "a")
    builder.add_node("a", lambda state: {"items": [kinds.changed(state["items"][0], change)]})
    graph, config = builder.compile(InMemorySaver()), {"configurable": {"thread_id": "1"}}
    graph.invoke({"items": [make()]}, config)
    (back,) = graph.get_state(config).values["items"]
    assert kinds.likeness(back) == kinds.likeness(kinds.changed(make(), change))
