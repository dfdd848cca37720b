"""The plumbing, on a real small model. Its answers are poor, and are not judged.

It is opt-in: see `support/real_model.py`.
"""

import openai
import pytest
from langchain_openai import ChatOpenAI
from support.real_model import MODEL, OPT_IN, model_served

from towpath import Budget, Command, InMemorySaver
from towpath.agents import Agent, OpenAIChat

pytestmark = OPT_IN


@pytest.fixture(scope="module")
def address():
    with model_served() as address:
        yield address


def test_an_agents_tokens_make_up_its_answer(address):
    model = OpenAIChat(MODEL, client=openai.OpenAI(**address), max_tokens=30)
    agent = Agent(model, budget=Budget(tokens=10_000))
    chunks = list(
        agent.stream({"messages": "What is a canal?"}, stream_mode=["messages", "values"])
    )
    tokens = [data[0].content for mode, data in chunks if mode == "messages"]
    answer = chunks[-1][1]["messages"][-1]
    print(tokens, answer.usage_metadata)
    assert len(tokens) > 1 and "".join(tokens) == answer.content
    assert answer.usage_metadata["output_tokens"] > 1


def test_the_customer_service_example_replies(address):
    from customer_service import INTENTS, build_graph

    model = ChatOpenAI(model=MODEL, extra_body={"max_tokens": 30}, **address)
    graph, thread = build_graph(model, InMemorySaver()), {"configurable": {"thread_id": "1"}}
    chunks = graph.stream({"messages": "Where is my order A1001?"}, thread, stream_mode="messages")
    draft = "".join(
        token.text for token, about in chunks if about["langgraph_node"] == "write_reply"
    )
    if graph.get_state(thread).interrupts:
        graph.invoke(Command(resume={"approve": True}), thread)
    state = graph.get_state(thread).values
    print(state)
    assert state["intent"] in INTENTS and state["messages"][-1].content == draft != ""
