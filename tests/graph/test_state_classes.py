"""A state that is declared as a pydantic model or a dataclass, with the options that those have."""

import dataclasses
import operator
from typing import Annotated, Any, TypedDict
from uuid import UUID, uuid4

import pydantic
import pydantic.v1
import pytest
from pydantic import (
    AliasChoices,
    AliasPath,
    Base64Str,
    BaseModel,
    Field,
    Json,
    SecretStr,
    create_model,
)
from typing_extensions import TypeAliasType

from towpath import START, Command, InMemorySaver, StateGraph, TowpathWarning, interrupt

THREAD = {"configurable": {"thread_id": "1"}}


def chain(schema, *nodes):
    builder = StateGraph(schema).add_sequence([(f"n{at}", it) for at, it in enumerate(nodes)])
    return builder.add_edge(START, "n0").compile(InMemorySaver())


def count(state):
    return {"n": state.n + 1}


def ask_and_give_back(state):
    interrupt("Go on?")
    return state


def model(field, **config):
    return create_model("State", n=(int, field), __config__=config)


@pydantic.dataclasses.dataclass
class Checked:
    n: int = Field(0, alias="N")


@dataclasses.dataclass(slots=True)
class Derived:
    n: int = 0
    _: dataclasses.KW_ONLY
    twice: int = dataclasses.field(init=False)

    def __post_init__(self):
        self.twice = 2 * self.n


class Rich(BaseModel, strict=True, frozen=True, extra="forbid"):
    n: int = Field(exclude=True, frozen=True, serialization_alias="out")
    pair: tuple[int, int] = (1, 2)
    notes: list[str] = Field(default_factory=list)
    token: SecretStr = SecretStr("t")
    _visits: int = 0

    @pydantic.computed_field
    def twice(self) -> int:
        return 2 * self.n


ALIASED = [
    (model(Field(0, alias="N")), {"N": 1}),
    (model(Field(alias="N"), extra="forbid"), {"N": 1}),
    (model(Field(0, validation_alias=AliasChoices("N", "number"))), {"number": 1}),
    (model(Field(0, validation_alias=AliasPath("numbers", 0))), {"numbers": [1]}),
    (model(0, alias_generator=str.upper, extra="allow"), {"N": 1}),
    (model(0, alias_generator=str.upper, populate_by_name=True), {"N": 1}),
    (Checked, {"N": 1}),
]


@pytest.mark.parametrize(
    ("schema", "input"), [*ALIASED, *((it, {"n": 1}) for it in (*dict(ALIASED), Derived, Rich))]
)
def test_every_node_sees_what_was_written(schema, input):
    graph = chain(schema, count, ask_and_give_back, count)
    graph.invoke(input, THREAD)
    output = graph.invoke(Command(resume=True), THREAD, version="v2").value
    assert (type(output), output.n) == (schema, 3)


@pytest.mark.parametrize(("schema", "write"), ALIASED)
def test_a_node_may_write_by_alias(schema, write):
    assert chain(schema, lambda state: write, count).invoke({"n": 7}, THREAD) == {"n": 2}


@pytest.mark.parametrize("schema", [it for it, _ in ALIASED if it is not Checked])
def test_an_invalid_write_to_an_aliased_field_is_not_saved(schema):
    graph = chain(schema, lambda state: {"n": "many"})
    with pytest.raises(pydantic.ValidationError):
        graph.invoke({"n": 1}, THREAD)
    assert graph.get_state(THREAD).values == {"n": 1}


def test_fields_that_have_each_others_names_as_aliases_stay_apart():
    swapped = create_model("State", a=(int, Field(alias="b")), b=(int, Field(alias="a")))
    graph = chain(swapped, lambda state: {"a": state.a * 10 + state.b})
    assert graph.invoke({"a": 1, "b": 2}, THREAD) == {"a": 12, "b": 2}


def test_a_model_of_pydantic_1_has_its_fields_as_keys():
    old = pydantic.v1.create_model("State", n=(int, 0))
    assert chain(old, lambda state: None).invoke(old(n=1), THREAD) == {"n": 1}


@pytest.mark.parametrize("extra", ["allow", "forbid"])
def test_an_extra_key_of_the_input_is_not_dropped_in_silence(extra):
    with pytest.warns(TowpathWarning, match="The input 'more' is not a field"):
        assert chain(model(0, extra=extra), count).invoke({"more": 1}, THREAD) == {"n": 1}


def test_nor_is_one_of_an_instance_that_a_node_returns():
    schema = model(0, extra="allow")
    with pytest.warns(TowpathWarning, match="wrote 'more'"):
        chain(schema, lambda state: schema(more=1)).invoke({}, THREAD)


def test_a_default_factory_that_gives_each_node_another_value_is_warned_of():
    class State(BaseModel):
        n: int = 0
        id: UUID = Field(default_factory=uuid4)
        client: Any = Field(default_factory=object, exclude=True)
        name: str = Field(default_factory=lambda: "ada")

    def graph(first):
        return StateGraph(State).add_sequence([("a", first), ("b", count)]).add_edge(START, "a")

    with pytest.warns(TowpathWarning, match="another 'id'"):
        graph(count).compile().invoke({})
    pinned = graph(lambda state: {"id": state.id}).compile()
    assert pinned.invoke({})["id"] != pinned.invoke({})["id"]


def declared(how, kind, default):
    hint, is_mutable = Annotated[kind, operator.add], isinstance(default, list)
    options = {"default_factory": lambda: default} if is_mutable else {"default": default}
    if how == "pydantic":
        return create_model("State", n=(hint, Field(**options)))
    return dataclasses.make_dataclass("State", [("n", hint, dataclasses.field(**options))])


@pytest.mark.parametrize("how", ["pydantic", "dataclass"])
@pytest.mark.parametrize(("kind", "default"), [(int, 10), (list[str], ["a"]), (int | None, 10)])
def test_a_default_that_a_reducer_ignores_is_warned_of(how, kind, default):
    write = ["b"] if isinstance(default, list) else -1
    with pytest.warns(TowpathWarning, match="The default of State.n, .* is ignored"):
        graph = chain(declared(how, kind, default), lambda state: {"n": write})
    assert graph.invoke({}, THREAD) == {"n": write}


@pytest.mark.parametrize("how", ["pydantic", "dataclass"])
@pytest.mark.parametrize(("kind", "default"), [(int, 0), (list, []), (int | None, None)])
def test_a_default_that_makes_no_difference_is_not(how, kind, default):
    graph = chain(declared(how, kind, default), lambda state: None)
    assert graph.invoke({"n": default}, THREAD) == {"n": default}


def test_a_reducer_that_is_not_last_is_warned_of():
    with pytest.warns(TowpathWarning, match="Put add last"):
        StateGraph(TypedDict("State", {"n": Annotated[int, operator.add, Field(gt=0)]}))


class Encoded(BaseModel):
    n: int = 0
    text: Base64Str = Field(exclude=True)
    many: list[pydantic.Base64UrlBytes]
    ids: Json[list[int]]
    anything: Json
    maybe: Json[dict[str, UUID]] | None = None


@pytest.mark.parametrize("make_input", [dict, Encoded])
def test_a_field_that_pydantic_decodes_is_decoded_once_for_each_node(make_input):
    given = {"text": "YUdrPQ==", "many": [b"aGk="], "ids": "[1]", "anything": '"2"'}
    given["maybe"] = f'{{"a":"{UUID(int=1)}"}}'

    def add_id(state):
        return state.model_copy(update={"ids": [*state.ids, 2]})

    graph = chain(Encoded, count, ask_and_give_back, add_id, count)
    graph.invoke(make_input(**given), THREAD)
    state = graph.invoke(Command(resume=True), THREAD, version="v2").value
    assert vars(state) == vars(Encoded(**given | {"n": 2, "ids": "[1, 2]"}))
    assert state.text == "aGk="  # It could be decoded again.


def test_a_state_that_does_not_decode_a_field_gets_it_decoded():
    class State(TypedDict):
        text: str

    builder = StateGraph(State, input_schema=create_model("Input", text=(Base64Str, ...)))
    graph = builder.add_node("n", lambda state: {}).add_edge(START, "n").compile()
    assert graph.invoke(builder.input_schema(text="aGk=")) == {"text": "hi"}


Log = Annotated[list[int], operator.add]


@pytest.mark.parametrize(
    "hint", [Log | None, Annotated[Log | None, "a note"], TypeAliasType("Alias", Log)]
)
def test_a_reducer_inside_a_union_or_an_alias_is_warned_of(hint):
    with pytest.warns(TowpathWarning, match="reducer of 'log' is ignored.*outermost"):
        StateGraph(create_model("State", log=(hint, None)))
