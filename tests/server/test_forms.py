"""Forms, as far as the pages' HTML and the API tell. `test_forms_in_browser.py` has the rest."""

import datetime as dt
import html
import json
import operator
import re
from decimal import Decimal
from typing import Annotated, TypedDict

import pytest
from support import form_flows as flows
from support.form_flows import Crate, Size
from support.served_flows import Verdict

from towpath import DAG, START, Engine, InMemorySaver, StateGraph, Task, entrypoint, interrupt
from towpath.server import create_app
from towpath.server.studio.forms import answer_fields, input_fields

DUE = dt.datetime(2026, 7, 1, 8, 30, tzinfo=dt.UTC)
PLAN = {"boxes": 1, "due": "2026-07-01T08:30Z", "to": {"zip": "02134", "floor": None}}
TYPED = {
    "due": "2026-07-01T08:30:00+00:00",
    "size": "l",
    "crate": {"weight": "1.10", "packed": "2026-01-31"},
    "days": ["2026-02-01"],
    "env": "test",
}


@pytest.fixture
def served(db):
    with Engine(db, flows=flows.FLOWS) as engine:
        yield engine


def text_of(reply):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", reply.text)).split())


def kinds(fields):
    return [kinds(it.parts) or [it.item.kind] if it.parts or it.item else it.kind for it in fields]


def fork_form(api, run, point=""):
    """The part that time travel loads, and the paths of its fields."""
    page = api.get(f"/runs/{run}?view=travel{point and f'&point={point}'}").text
    part = api.get(html.unescape(re.search(r'data-load="([^"]*/points/[^"]*)', page)[1]))
    return part, [json.loads(it)[1:] for it in re.findall(r"data-field='(.*?)'", part.text)]


LOOP = {"properties": {"a": {"$ref": "#/$defs/A"}}, "required": ["a"]}


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        (None, ["loose"]),
        (Verdict.model_json_schema(), ["choice", "choice", "integer", "text"]),
        (
            flows.Delivery.model_json_schema(),
            ["integer", "datetime", ["line", "integer"], ["line"], "text"],
        ),
        ({"type": ["string", "null"]}, ["text"]),
        ({"anyOf": [{"const": 1}, {"enum": ["a"]}]}, ["choice"]),
        ({"type": "array"}, ["json"]),
        ({"type": "array", "items": {"$ref": "#"}}, ["json"]),
        ({"type": "array", "items": {"properties": {"a": {}}}}, ["json"]),
        ({"$ref": "#/$defs/A", "$defs": {"A": LOOP}}, ["json"]),
        ({"properties": 3}, ["json"]),
    ],
)
def test_any_schema_gives_a_form(schema, expected):
    assert kinds(answer_fields(schema)) == expected


def test_a_field_with_no_title_is_labelled_like_those_beside_it():
    titled = {"properties": {"due_date": {"title": "Due Date"}, "ship_to": {}}}
    assert [it.label for it in answer_fields(titled)] == ["Due Date", "Ship To"]
    assert [it.label for it in answer_fields({"properties": {"ship_to": {}}})] == ["ship_to"]


def test_each_input_has_a_control_for_its_type():
    assert kinds(input_fields(flows.typed)) == [
        *("datetime", "choice", ["line", "date"], ["date"], "choice")
    ]
    assert kinds(input_fields(flows.shop)) == [
        *("message", ["line"], "integer", "choice", "datetime", "line")
    ]


def test_a_refusal_names_the_path_of_each_wrong_field(api, served):
    served.run("delivery", id="a")
    wrong = PLAN | {"boxes": 0, "to": {"zip": "1", "floor": None}, "tags": ["a", 2]}
    reply = api.post("/api/runs/a/answer", json={"value": wrong})
    assert reply.status_code == 422
    assert {tuple(it["path"]): it["detail"] for it in reply.json()["fields"]} == {
        ("value", "boxes"): "It must be more than 0.",
        ("value", "to", "zip"): r"It must match the pattern ^\d{5}$.",
        ("value", "tags", 1): "It must be of type string.",
        ("value", "driver"): "It is missing.",
    }


def test_an_input_is_converted_if_the_request_asks_for_that(api, served):
    def start(id, input, **more):
        return api.post("/api/runs", json={"flow": "typed", "id": id, "input": input} | more)

    wrong = start("a", TYPED | {"env": "prdo", "crate": {"weight": "x"}}, convert=True).json()
    assert [it["path"][1:] for it in wrong["fields"]] == [
        ["crate", "weight"],
        ["crate", "packed"],
        ["env"],
    ]
    start("a", TYPED, convert=True)
    api.post("/api/runs/a/fork", json={"id": "b", "update": {"size": "s"}, "convert": True})
    served.work(until_idle=True)
    rest = Crate(Decimal("1.10"), dt.date(2026, 1, 31)), {dt.date(2026, 2, 1)}, "test"
    assert served.get("a").result["echo"] == (DUE, Size.LARGE, *rest)
    assert served.get("b").result["echo"] == (DUE, Size.SMALL, *rest)
    assert 'value="1.10"' in fork_form(api, "a")[0].text


def test_an_answer_is_called_answered_only_once_its_task_has_taken_it(api, served):
    run = served.run("delivery", id="a")
    address = f"/runs/a/question?question={run.questions[0].id}"

    def state():
        return re.search(r'data-state="(\w+)', api.get(address).text)[1]

    run.answer(PLAN | {"driver": "Bo"}, by="ada")
    assert state() == "checking"
    run.resume()
    assert state() == "open" and "Bo is not on duty" in text_of(api.get(address))
    run.answer(PLAN | {"driver": "Cy"}, by="eve").resume()
    assert state() == "answered"
    assert re.search(r'Answered by eve .*"driver": "Cy"', text_of(api.get(address)))
    assert re.search(
        r'plan Answered How\? Deadline .* By eve .*"Cy".*"Bo".* by ada was refused: driver',
        text_of(api.get("/runs/a")),
    )


def test_the_run_shows_a_default_and_an_expiry(db, clock, listen):
    tasks = [
        Task("late", lambda: interrupt("Ship?", timeout="1h", default={"ship": False})),
        Task("odd", lambda: bool(interrupt("Wrap?", timeout="9h", default=object()))),
    ]
    with Engine(db, clock=clock) as engine, listen(create_app(engine, token="secret")) as api:
        run = engine.run(DAG(tasks), id="a")
        [late] = (it.id for it in run.questions if it.task == "late")
        clock.advance("2h")
        run.resume().cancel()
        page = text_of(api.get("/runs/a"))
        assert re.search(r'Expired Ship\? Deadline [^,]* , with the default {"ship": false}', page)
        assert "odd No longer asked Wrap?" in page
        assert 'its default, {"ship": false}' in text_of(
            api.get(f"/runs/a/question?question={late}")
        )


@pytest.mark.parametrize("has_code", [True, False])
def test_a_graphs_fork_form_opens_where_work_is_left_and_has_types(served, db, listen, has_code):
    given = {"messages": [("user", "hi")], "tags": ["a"], "env": "test", "due": DUE}
    served.run("shop", given, id="a")
    with (
        Engine(db, flows=flows.FLOWS if has_code else []) as engine,
        listen(create_app(engine, token="secret")) as api,
    ):
        part, _ = fork_form(api, "a")
        assert "No task follows" not in part.text and "done" not in text_of(part)
        found = re.findall(
            r"""data-path='\["update", "(\w+)[^>]*? data-kind="(?!json)(\w+)""", part.text
        )
        assert dict(found) == {
            "messages": "message",
            "tags": "list",
            "total": "integer",
            "env": "choice",
            "due": "datetime",
            "note": "text",
        }
        for key, wrong in {"total": "many", "tags": "a, b"}.items():
            body = {"update": {key: {"__overwrite__": wrong}}, "convert": True}
            [field] = api.post("/api/runs/a/fork", json=body).json()["fields"]
            assert field["path"] == ["update", key]


def test_a_fork_form_offers_only_keys_that_the_fork_takes(api, served):
    @entrypoint(checkpointer=InMemorySaver())
    def greet(name: str):
        return name

    served.run(greet, "Ada", id="entry")
    assert fork_form(api, "entry")[1] == []

    tasks = [
        Task("bad", lambda: 1 / 0),
        Task("good", lambda: 1),
        Task("either", lambda *results: 2, depends_on=["bad", "good"], join="always"),
        Task("last", lambda either, good, n=0: 3, depends_on=["either", "good"]),
    ]
    served.run(DAG(tasks), id="dag")
    offered = fork_form(api, "dag", "3")[1]
    assert ["good"] in offered
    for key in ("either", "good", "n"):
        reply = api.post("/api/runs/dag/fork", json={"at": "last", "update": {key: 5}})
        assert reply.is_success == ([key] in offered), key


def test_a_fork_has_types_for_keys_that_are_no_inputs(api, served):
    class Given(TypedDict):
        note: str

    graph = StateGraph(flows.Shop, input_schema=Given).add_node("a", lambda it: None)
    run = served.run(graph.add_edge(START, "a").compile(name="narrow"), {"note": "a"}, id="a")
    for id, due, status in (("b", "soon", 422), ("c", TYPED["due"], 201)):
        body = {"id": id, "at": "a", "update": {"due": due}, "convert": True}
        assert api.post("/api/runs/a/fork", json=body).status_code == status
    assert served.get("c").resume().result == run.result | {"due": DUE}


def test_a_state_of_one_value_is_forked_with_the_key_that_its_form_offers(api, served):
    graph = StateGraph(Annotated[list[int], operator.add]).add_node("a", lambda it: [1])
    served.run(graph.add_edge(START, "a").compile(name="one"), [5], id="a")
    [[key]] = fork_form(api, "a")[1]
    body = {"id": "b", "at": "a", "update": {key: {"__overwrite__": [7]}}, "convert": True}
    api.post("/api/runs/a/fork", json=body)
    assert served.get("b").resume().result == [7, 1]
