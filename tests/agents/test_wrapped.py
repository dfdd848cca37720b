"""Models and tools that come wrapped, or that say more or less than is usual."""

from functools import partial
from typing import Annotated

import pytest
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from support.model_server import Script, calls

from towpath import InvalidFlowError, TowpathWarning, effect
from towpath.agents import Agent
from towpath.langgraph.prebuilt import InjectedState


class Model(GenericFakeChatModel):
    def bind_tools(self, tools):
        return self.bind(tools=tools)


def add(a: int, b: int = 1):
    """Add two numbers."""
    return a + b


def test_a_chain_that_cannot_be_told_of_the_tools_gets_a_warning():
    model = Model(messages=iter([]))
    with pytest.warns(TowpathWarning, match="has no bind_tools"):
        Agent(list | model, [add])
    Agent(list | model.bind_tools([]), [add])


def test_calls_with_one_id_or_none_are_each_answered():
    asked = [{"name": "add", "args": {"a": a}, "id": id} for a, id in enumerate(["x", "x", None])]
    model = Model(messages=iter([AIMessage("", tool_calls=asked), "done"]))
    _, reply, *answers, _ = Agent(model, [add]).invoke({"messages": "hi"})["messages"]
    assert {it.tool_call_id: it.content for it in answers} == {
        call["id"]: str(call["args"]["a"] + 1) for call in reply.tool_calls
    }
    assert len(answers) == len({it.tool_call_id for it in answers}) == 3


def test_a_partial_does_not_hand_the_model_an_injected_parameter():
    def peek(db, state: Annotated[dict, InjectedState]):
        """Look at the state."""

    with pytest.raises(InvalidFlowError, match="is a partial"):
        Agent(Script("done"), [partial(peek, db=1)])


@pytest.mark.thorough
def test_an_idempotent_effect_in_a_partial_is_tried_again(engine):
    @effect(idempotent=True)
    def pay(account: str, cents: int):
        """Pay."""
        tries.append(cents)
        if len(tries) == 1:
            raise ConnectionResetError
        return "paid"

    tries = []
    agent = Agent(Script(calls(pay={"cents": 5}), "done"), [partial(pay, account="a")])
    assert (engine.run(agent, {"messages": "hi"}).status, tries) == ("succeeded", [5, 5])


@pytest.mark.parametrize("made", [[{"name": "add", "args": {}}], {"function": {"name": "add"}}])
def test_calls_in_another_format_are_refused_with_the_right_one(made):
    with pytest.raises(TypeError, match="Give a list in OpenAI's format"):
        Agent(lambda *_: {"tool_calls": made}, [add]).invoke({"messages": "hi"})
