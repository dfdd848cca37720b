import pytest
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from support.model_server import Script, calls

from towpath import END, START, InvalidFlowError, MessagesState, Retryable, StateGraph
from towpath.agents import Router


def routed(router):
    graph = StateGraph(MessagesState).add_node("route", router).add_edge(START, "route")
    for name in ("refund", "person", "drop_tables"):
        graph.add_node(name, lambda _, name=name: {"messages": [AIMessage(name)]})
    return graph.compile()


@pytest.mark.parametrize(
    ("said", "last"),
    [
        ("refund", "refund"),
        (' "Refund".\n', "refund"),
        ("end", "hi"),
        ("do not refund", "person"),
        ("drop_tables", "person"),
        ("", "person"),
        (calls(refund={}), "person"),
    ],
    ids=lambda it: it if isinstance(it, str) else "call",
)
def test_only_a_declared_target_is_followed(invoke, said, last):
    model = Script(Retryable(after=0), said)
    graph = routed(Router(model, {"refund": "wants money back", END: ""}, default="person"))
    assert invoke(graph, {"messages": "hi"})["messages"][-1].content == last
    assert "- refund: wants money back" in model.seen[1][0]["content"]


def test_a_guard_refuses_and_the_run_says_so(start):
    async def guard(state, target):
        return (state["messages"][0].content, target) != ("hi", "refund")

    model = Script("refund")
    run = start(
        routed(
            Router(model, ["refund"], default="person", guard=guard, prompt=lambda _: "in short")
        ),
        {"messages": "hi"},
    )
    assert (run.result["messages"][-1].content, model.seen[0][1]["content"]) == (
        "person",
        "in short",
    )
    assert "The guard refused 'refund'" in run.logs[0].message


@pytest.mark.parametrize(
    "model",
    [Script("refund"), GenericFakeChatModel(messages=iter(["refund"]))],
    ids=["plain", "langchain"],
)
def test_its_choice_is_not_streamed(model):
    graph = routed(Router(model, ["refund"], default="person"))
    assert [
        about["langgraph_node"]
        for _, about in graph.stream({"messages": "hi"}, stream_mode="messages")
    ] == ["refund"]


def test_its_targets_are_edges_of_the_graph():
    edges = routed(Router(Script(""), ["refund"], default="person")).get_graph().edges
    assert {edge.target for edge in edges if edge.source == "route"} == {"refund", "person"}
    with pytest.raises(InvalidFlowError, match="refnud"):
        routed(Router(Script(""), ["refnud"], default="person"))
