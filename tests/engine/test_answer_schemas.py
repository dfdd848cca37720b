"""An answer is checked against the whole of its question's schema before it is recorded."""

import datetime as dt
import enum
import re
import socket
import subprocess
import sys
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import pydantic as pd
import pytest
from support.graphs import THREAD, asks, graph_of

from towpath import (
    DAG,
    Command,
    Engine,
    InMemorySaver,
    InvalidInputError,
    Task,
    TowpathWarning,
    interrupt,
)


@pytest.fixture
def ask():
    def asking(schema):
        return engine.run(DAG([Task("ask", lambda: repr(interrupt("?", response_schema=schema)))]))

    with Engine(":memory:") as engine:
        yield asking


ZIP = {"type": "string", "pattern": r"^\d{5}$"}
DRAFT_7 = "http://json-schema.org/draft-07/schema#"
BY_PATTERN = {"patternProperties": {"^n": {"type": "integer"}}}


@pytest.mark.parametrize(
    ("schema", "bad", "reason", "good"),
    [
        ({"properties": {"zip": ZIP}}, {"zip": "123"}, "'zip' must match the pattern", {}),
        ({"exclusiveMinimum": 0}, 0, "it must be more than 0", 0.5),
        ({"multipleOf": 0.01}, 0.075, "a multiple of 0.01", 0.07),
        pytest.param({"maximum": 5}, 10**5000, "too large", 5, id="huge"),
        ({"type": "integer"}, True, "of type integer", 1),
        ({"items": {"$ref": "#/$defs/z"}, "$defs": {"z": ZIP}}, ["12345", 1], "'1' must", ()),
        ({"anyOf": [ZIP, {"type": "null"}]}, "1", "must match", None),
        ({"uniqueItems": True}, [{"a": 1}, {"a": 1.0}], "same item twice", [1, True]),
        ({"required": ["a", "b"]}, {}, "'a' is missing; 'b' is missing", {"a": 1, "b": 1}),
        (BY_PATTERN, {"n1": "x"}, "'n1' must be of type", {"x": "x"}),
        (BY_PATTERN | {"additionalProperties": False}, {"x": 1}, "'x' is not asked", {"n": 1}),
        ({"allOf": [BY_PATTERN], "unevaluatedProperties": False}, {"x": 1}, "rule", {"n": 1}),
        ({"if": {"const": 1}, "then": False}, 1, "not allowed", 2),
        ({"$schema": DRAFT_7, "items": [ZIP]}, ["1"], "must match", ["12345", 1]),
    ],
)
def test_every_keyword_is_checked(ask, schema, bad, reason, good):
    run = ask(schema)
    with pytest.raises(InvalidInputError, match=re.escape(reason)):
        run.answer(bad)
    assert "question_answered" not in {it.kind for it in run.events()}
    assert run.answer(good).resume().result == {"ask": repr(good)}


def test_a_command_is_checked_too():
    graph = graph_of(">q", q=asks("q", response_schema=ZIP)).compile(InMemorySaver())
    graph.invoke({}, THREAD)
    with pytest.raises(InvalidInputError, match="must match"):
        graph.invoke(Command(resume="123"), THREAD)
    assert graph.invoke(Command(resume="02134"), THREAD) == {"log": ["02134"]}


class Address(pd.BaseModel):
    zip: str = pd.Field(pattern=r"^\d{5}$")
    tags: Annotated[list[str], pd.BeforeValidator(lambda it: it.split(","))] = []


class Parcel(pd.BaseModel):
    boxes: int = pd.Field(gt=0)
    to: Address | None = None


def test_a_types_schema_is_checked_beside_a_validator_of_its_own(ask):
    run = ask(Parcel)
    with pytest.raises(InvalidInputError, match=r"'boxes' must be more than 0; 'to.zip' must"):
        run.answer({"boxes": "0", "to": {"zip": "1", "tags": "a,b"}})
    run.answer({"boxes": "2", "to": {"zip": "02134", "tags": "a,b"}})
    assert "boxes=2" in run.resume().result["ask"] and "['a', 'b']" in run.result["ask"]


class Size(enum.IntEnum):
    SMALL = 1


class Colour(enum.Enum):
    RED = "red"

    @classmethod
    def _missing_(cls, value):
        return cls.RED


class Point(NamedTuple):
    x: int


class Stripped(pd.BaseModel, str_strip_whitespace=True):
    code: str = pd.Field(max_length=2)


class ByName(pd.BaseModel, populate_by_name=True):
    code: int = pd.Field(alias="Code")


class Tree(pd.BaseModel):
    size: Annotated[int, pd.BeforeValidator(len)]
    below: "Tree | None" = None


@dataclass
class Cat:
    kind: Literal["cat"]
    lives: int


@dataclass
class Dog:
    kind: Literal["dog"]


CONVERTED = [
    (int, " 3 "),
    (int, "3.0"),
    (int, True),
    (float, "1e3"),
    (bool, "Yes"),
    (bool, 0.0),
    (str, b"bytes"),
    (Decimal, "1e3"),
    (Size, "1"),
    (Colour, "RED"),
    (Path, Path("a")),
    (dt.datetime, 1_700_000_000),
    (dt.date, dt.date(2026, 1, 31)),
    (dt.timedelta, 90),
    (Point, {"x": 1}),
    (tuple[int, bool], ("1", "no")),
    (Annotated[set[int], pd.Field(max_length=1)], [1, 1]),
    (dict[int, int], {1: "2"}),
    (Annotated[float, pd.Field(multiple_of=0.1)], 0.1 + 0.2),
    (Annotated[int, pd.AfterValidator(abs), pd.Field(gt=0)], -1),
    (Annotated[str, pd.Field(pattern=re.compile("^a$", re.IGNORECASE))], "A"),
    (Annotated[str, pd.StringConstraints(strip_whitespace=True, max_length=1)], " a "),
    (Annotated[Cat | Dog, pd.Field(discriminator="kind")], {"kind": "cat", "lives": "9"}),
    (pd.Json[list[int]], b"[1]"),
    (list[Stripped], [{"code": " ab "}]),
    (ByName, {"code": 1}),
    (Tree, {"size": "ab", "below": {"size": "c", "below": {"size": []}}}),
    (Address, Address(zip="02134")),
]


@pytest.mark.parametrize(("kind", "given"), CONVERTED)
def test_what_pydantic_converts_is_not_refused(ask, kind, given):
    model = pd.create_model("Answer", it=kind)
    expected = repr(model(it=given))
    assert ask(model).answer({"it": given}).resume().result == {"ask": expected}


def test_a_remote_reference_is_not_fetched(ask):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        run = ask({"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/a.json", "minimum": 1})
        with pytest.warns(TowpathWarning, match="not within the schema"):
            with pytest.raises(InvalidInputError, match="at least 1"):
                run.answer(0)
            run.answer(1)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize("schema", [{"type": "str"}, {"pattern": "("}, {"minLength": "2"}])
def test_a_keyword_that_makes_no_sense_does_not_block_the_question(ask, schema):
    run = ask(schema)
    with pytest.warns(TowpathWarning, match="is not checked"):
        run.answer("a")
    assert run.questions == []


ENDLESS = "^(a|a)*$"


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"$schema": DRAFT_7, "$ref": "#"}, 1),
        ({"pattern": "((a{1000}){1000}){1000}"}, "a"),
        ({"unevaluatedItems": False}, [0] * 6000),
        *(
            pytest.param(*it, marks=pytest.mark.thorough)
            for it in [
                ({"pattern": ENDLESS}, "a" * 60 + "!"),
                ({"patternProperties": {ENDLESS: {}}}, {"a" * 60 + "!": 1}),
                ({"items": {"title": "Any"}}, [0] * 5_000_000),
            ]
        ),
    ],
    ids=lambda it: str(it)[:30] if isinstance(it, dict) else "",
)
def test_a_check_always_ends(ask, schema, value):
    with pytest.raises(InvalidInputError, match="too large or too deep"):
        ask(schema).answer(value)


@pytest.mark.thorough
def test_a_run_that_checks_no_answer_does_not_import_the_checker():
    program = """
import sys
from towpath import DAG, Task, interrupt
DAG([Task("ask", lambda: interrupt("?", response_schema={"type": "string"}))]).invoke()
assert not {"jsonschema", "regex"} & {*sys.modules}
"""
    subprocess.run([sys.executable, "-c", program], check=True)
