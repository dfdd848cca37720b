"""The plumbing, on a real small model. Its answers are poor, and are not judged.

It runs only if TRANSFORMERS names the `transformers` command, of an environment that has
`transformers[serving]` and torch. That command downloads the model, and serves it on loopback.
"""

import os
import subprocess
from contextlib import suppress

import openai
import pytest
from langchain_openai import ChatOpenAI
from support.processes import wait_until
from support.servers import free_port

from towpath import Budget, Command, InMemorySaver
from towpath.agents import Agent, OpenAIChat

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

pytestmark = [
    pytest.mark.skipif("TRANSFORMERS" not in os.environ, reason="it is opt-in"),
    pytest.mark.timeout(900),
    pytest.mark.filterwarnings("ignore:.*is not whole"),
]


@pytest.fixture(scope="module")
def address():
    port = free_port()
    address = {"base_url": f"http://127.0.0.1:{port}/v1", "api_key": "none"}

    def is_up():
        assert server.poll() is None
        with suppress(openai.APIConnectionError):
            return openai.OpenAI(max_retries=0, **address).get(
                f"http://127.0.0.1:{port}/health", cast_to=object
            )

    command = [
        os.environ["TRANSFORMERS"],
        "serve",
        MODEL,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    with subprocess.Popen(command) as server:
        try:
            wait_until(is_up, 600)
            yield address
        finally:
            server.terminate()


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
