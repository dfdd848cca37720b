"""Programs on LangChain's `create_agent`, for `support.aliased`."""

import asyncio
import operator
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NotRequired

import pydantic
from langchain.agents import AgentState, create_agent
from langchain.agents import middleware as mw
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langchain.tools import InjectedState, InjectedStore, InjectedToolCallId, ToolRuntime, tool
from langchain_core.messages import ToolMessage
from langchain_mcp_adapters.client import MultiServerMCPClient
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_stream_writer
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.store.base import BaseStore
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, interrupt
from support.peers import THREAD
from support.scripted_model import call, scripted

ASK = {"messages": [("user", "hi")]}
MODES = ["values", "updates", "messages", "custom", "tasks", "tools", "checkpoints", "debug"]
ADD, PAY = call("add", a=1, b=2), call("pay", cents=5)
APPROVE = Command(resume={"decisions": [{"type": "approve"}]})


@tool
def add(a: int, b: int) -> int:
    """Add two numbers."""
    get_stream_writer()({"adding": [a, b]})
    return a + b


@tool
def pay(cents: int) -> str:
    """Pay."""
    return f"paid {cents}"


@tool
def broken() -> str:
    """Fail."""
    raise ConnectionError("down")


class Weather(pydantic.BaseModel):
    """The weather."""

    degrees: int


@dataclass
class User:
    name: str


def _agent(*replies, tools=(add, pay, broken), **options):
    return create_agent(scripted(*replies), tools, checkpointer=InMemorySaver(), **options)


def _asking(*replies, **options):
    return _agent(*replies, middleware=[mw.HumanInTheLoopMiddleware({"pay": True})], **options)


def _all_of(side, agent, *inputs, modes=MODES, **options):
    """Every chunk of each call, and the thread as it is after each."""
    for input in inputs or [ASK]:
        yield side.stream(agent, input, stream_mode=modes, subgraphs=True, **options)
        yield side.state(agent, subgraphs=True)
    # Of the input's own task, LangGraph shows the messages and Towpath what the caller gave.
    yield [it for it in side.history(agent) if it[0].next != (START,)]


def _results(side, agent, *inputs, **options):
    for input in inputs or [ASK]:
        yield side.invoke(agent, input, **options)
        yield side.state(agent)


def a_tool_loop(side):
    yield side.invoke(create_agent(scripted(ADD, "It is 3."), [add]), ASK)
    yield from _all_of(side, _agent(ADD, "It is 3.", name="adder", system_prompt="Add."))


def chunks_of_version_2(side):
    agent = _asking(PAY, "Paid.")
    yield side.stream(agent, ASK, stream_mode=MODES, version="v2")
    yield side.invoke(agent, APPROVE, version="v2")


def calls_side_by_side(side):
    yield from _results(side, _agent([ADD, PAY, call("add", "2", a=5, b=5)], "Done."))


def memory_of_a_thread_and_a_fork(side):
    agent = _agent("One.", "Two.", "Again.", "After.")
    yield from _results(side, agent, ASK, ASK)
    before = [it for it in agent.get_state_history(THREAD) if it.next == ("model",)][-1]
    yield side.invoke(agent, None, before.config)
    side.update(agent, {"messages": [("user", "edited")]})
    yield from _results(side, agent)


def calls_that_go_wrong(side):
    yield from _results(side, _agent(call("add", a="x"), call("nothing"), "Sorry."))
    yield side.invoke(_agent(call("broken")), ASK)
    yield side.invoke(_agent(ADD, ADD | {"id": "2"}), ASK, THREAD | {"recursion_limit": 3})


def each_decision_of_a_person(side):
    edited = {"name": "pay", "args": {"cents": 1}}
    for decision in (
        {"type": "approve"},
        {"type": "edit", "edited_action": edited},
        {"type": "reject", "message": "No."},
        {"type": "unknown"},
    ):
        answer = Command(resume={"decisions": [decision]})
        yield from _results(side, _asking([ADD, PAY], "Done."), ASK, answer)
    yield from _all_of(side, _asking(PAY, "Done."), ASK, APPROVE)


def tools_that_ask(side):
    @tool
    def ask(topic: str) -> str:
        """Ask."""
        return interrupt(topic)

    agent = _agent([call("ask", "1", topic="a"), call("ask", "2", topic="b")], "Ok.", tools=[ask])
    paused = side.invoke(agent, ASK)
    yield sorted(it.value for it in paused["__interrupt__"])
    yield side.invoke(agent, Command(resume={it.id: it.value for it in paused["__interrupt__"]}))


def breakpoints(side):
    yield from _all_of(side, _agent(ADD, "Done.", interrupt_before=["tools"]), ASK, None)


def summarization(side):
    summarizer = mw.SummarizationMiddleware(
        scripted("A summary.", "Another."), trigger=("messages", 4), keep=("messages", 2)
    )
    agent = _agent("One.", ADD, "Two.", "Three.", middleware=[summarizer])
    yield from _all_of(side, agent, ASK, ASK, ASK)


def retries_and_fallbacks(side):
    soon = {"initial_delay": 0, "jitter": False}
    down = ConnectionError("down")
    for middleware, replies in (
        (mw.ModelRetryMiddleware(**soon), (down, down, "Up.")),
        (mw.ModelRetryMiddleware(max_retries=0, on_failure="error", **soon), (down,)),
        (mw.ModelFallbackMiddleware(scripted("Spare.")), (down,)),
        (mw.ToolRetryMiddleware(**soon), (call("broken"), "Sorry.")),
        (mw.ToolRetryMiddleware(on_failure="error", **soon), (call("broken"),)),
    ):
        yield side.invoke(_agent(*replies, middleware=[middleware]), ASK)


def limits(side):
    calls = [ADD | {"id": str(n)} for n in range(3)]
    for middleware in (
        mw.ModelCallLimitMiddleware(run_limit=2, thread_limit=3),
        mw.ModelCallLimitMiddleware(run_limit=1, exit_behavior="error"),
        mw.ToolCallLimitMiddleware(thread_limit=1),
        mw.ToolCallLimitMiddleware(tool_name="add", run_limit=1, exit_behavior="end"),
    ):
        agent = _agent(*calls, "Done.", "Again.", middleware=[middleware])
        yield side.stream(agent, ASK, stream_mode=["values", "updates", "messages"])
        yield side.invoke(agent, ASK)


def other_middleware(side):
    todos = call("write_todos", todos=[{"content": "add", "status": "pending"}])
    yield from _all_of(side, _agent(todos, "Done.", middleware=[mw.TodoListMiddleware()]))
    mail = {"messages": [("user", "I am ada@example.com")]}
    for strategy in ("redact", "block"):
        hiding = mw.PIIMiddleware("email", strategy=strategy, apply_to_output=True)
        yield side.invoke(_agent("Hello ada@example.com", middleware=[hiding]), mail)
    emulator = mw.LLMToolEmulator(model=scripted("Four."))
    yield from _all_of(side, _agent(ADD, "Done.", middleware=[emulator]))
    editing = mw.ContextEditingMiddleware(edits=[mw.ClearToolUsesEdit(trigger=1, keep=0)])
    yield from _results(side, _agent(ADD, lambda it: it[-1].content, middleware=[editing]))


def a_shell_that_outlasts_a_pause(side):
    middleware = [mw.ShellToolMiddleware(), mw.HumanInTheLoopMiddleware({"shell": True})]
    agent = _agent(call("shell", command="echo hi"), "Done.", middleware=middleware)
    yield side.invoke(agent, ASK)
    yield side.invoke(agent, APPROVE)


def hooks_and_jumps(side):
    class Counted(AgentState):
        seen: NotRequired[Annotated[list, operator.add]]

    @mw.before_agent(state_schema=Counted)
    def greet(state, runtime):
        runtime.stream_writer(runtime.context.name)
        return {"seen": ["greet"]}

    @mw.after_model(can_jump_to=["model", "end"])
    def again(state, runtime):
        return {"jump_to": "model"} if state["messages"][-1].content == "Again." else None

    @mw.dynamic_prompt
    def prompt(request):
        return f"Serve {request.runtime.context.name}."

    @mw.after_agent(state_schema=Counted)
    def leave(state, runtime):
        return {"seen": ["leave"]}

    middleware = [greet, again, prompt, leave]
    agent = _agent(
        "Again.", ADD, lambda it: it[0].content, middleware=middleware, context_schema=User
    )
    yield from _all_of(side, agent, context=User("ada"))


def structured_output(side):
    good, bad = call("Weather", degrees=3), call("Weather", "bad", degrees="x")
    agent = _agent(ADD, bad, good, good | {"id": "2"}, response_format=ToolStrategy(Weather))
    yield from _all_of(side, agent, ASK, ASK)
    yield from _results(side, _agent('{"degrees": 3}', response_format=ProviderStrategy(Weather)))
    yield from _results(side, _agent(call("User", name="ada"), response_format=ToolStrategy(User)))


def what_a_tool_is_given(side):
    class Noted(AgentState):
        note: NotRequired[str]

    @tool
    def remember(text: str, runtime: ToolRuntime[User]) -> Command:
        """Remember."""
        runtime.store.put((runtime.context.name,), "note", {"text": text})
        seen = sorted(runtime.state), runtime.config["configurable"]["user"], len(runtime.tools)
        reply = ToolMessage(str(seen), tool_call_id=runtime.tool_call_id)
        return Command(update={"note": text, "messages": [reply]})

    @tool(return_direct=True)
    def recall(
        note: Annotated[str, InjectedState("note")],
        store: Annotated[BaseStore, InjectedStore()],
        id: Annotated[str, InjectedToolCallId],
        runtime: object,
    ) -> str:
        """Recall."""
        return f"{note} {store.get(('ada',), 'note').value} {id} {runtime.tool_call_id}"

    agent = _agent(
        *(call("remember", text="milk"), call("recall")),
        tools=[remember, recall],
        store=InMemoryStore(),
        state_schema=Noted,
        context_schema=User,
    )
    modes = [it for it in MODES if it != "tools"]  # Its chunks would hold the runtime itself.
    yield from _all_of(side, agent, modes=modes, context={"name": "ada"})


def as_a_subgraph(side):
    asking = [mw.HumanInTheLoopMiddleware({"pay": True})]
    inner = create_agent(scripted(PAY, "Paid."), [pay], middleware=asking, name="payer")
    builder = StateGraph(MessagesState).add_node(inner).add_edge(START, "payer")
    builder.add_node("after", lambda state: {"messages": [("ai", "Bye.")]})
    graph = builder.add_edge("payer", "after").compile(checkpointer=InMemorySaver())
    yield from _all_of(side, graph, ASK, APPROVE)
    yield graph.get_graph(xray=True).draw_mermaid()


def as_a_tool(side):
    asking = [mw.HumanInTheLoopMiddleware({"pay": True})]
    inner = create_agent(scripted(PAY, "Paid."), [pay], middleware=asking, name="payer")

    @tool
    def delegate(task: str) -> str:
        """Delegate."""
        return inner.invoke({"messages": [("user", task)]})["messages"][-1].text

    agent = _agent(call("delegate", task="pay"), "Done.", tools=[delegate], name="boss")
    yield from _all_of(side, agent, ASK, APPROVE)


def a_handoff_to_the_parent(side):
    @tool
    def hand_over(runtime: ToolRuntime) -> Command:
        """Hand over."""
        reply = ToolMessage("Over.", tool_call_id=runtime.tool_call_id)
        update = {"messages": [runtime.state["messages"][-1], reply]}
        return Command(graph=Command.PARENT, goto="second", update=update)

    builder = StateGraph(MessagesState).add_edge(START, "first")
    builder.add_node("first", create_agent(scripted(call("hand_over")), [hand_over]))
    builder.add_node("second", create_agent(scripted("Here."), []))
    yield from _all_of(side, builder.compile(checkpointer=InMemorySaver()))


def pictures_and_schemas():
    agent = _asking(response_format=ToolStrategy(Weather), context_schema=User)
    yield agent.get_graph().draw_mermaid()
    yield _asking(tools=[]).get_graph().draw_mermaid()
    yield [(it.id, it.metadata) for it in agent.get_graph().nodes.values()]
    yield sorted(agent.get_input_jsonschema()["properties"])
    yield sorted(agent.get_output_jsonschema()["properties"])
    yield agent.get_context_jsonschema(), agent.name, agent.config, sorted(agent.nodes)


async def events():
    agent = _asking(ADD, PAY, "All done.", name="clerk")
    for input in (ASK, APPROVE):
        seen = [it async for it in agent.astream_events(input, THREAD, durability="sync")]
        yield [(it["event"], it["name"]) for it in seen]
        yield seen


async def events_of_nested_agents():
    @tool
    async def delegate(task: str) -> str:
        """Delegate."""
        return (await inner.ainvoke({"messages": task}))["messages"][-1].text

    limit = [mw.ModelCallLimitMiddleware(run_limit=5)]
    inner = create_agent(scripted(ADD, "Three."), [add], name="inner", middleware=limit)
    model = scripted(call("delegate", task="add"), "Done.")
    outer = create_agent(model, [delegate], name="outer")
    graph = StateGraph(MessagesState).add_node(outer).add_edge(START, "outer").compile()
    seen = [it async for it in graph.astream_events(ASK)]
    yield [(it["event"], it["name"]) for it in seen]
    yield seen


async def tools_of_an_mcp_server():
    server = {"command": sys.executable, "args": [str(Path(__file__).with_name("mcp_server.py"))]}

    async def as_the_user(request, handler):
        if request.name == "whoami":
            request = request.override(args={"name": request.runtime.context.name})
        return await handler(request)

    client = MultiServerMCPClient(
        {"shop": server | {"transport": "stdio"}}, tool_interceptors=[as_the_user]
    )
    replies = [call("whoami", name="nobody"), call("fail")], PAY, "Done."
    agent = _asking(*replies, tools=await client.get_tools(), context_schema=User)
    for input in (ASK, APPROVE):
        result = await asyncio.wait_for(agent.ainvoke(input, THREAD, context=User("ada")), 60)
        yield [(it.type, it.text, getattr(it, "status", None)) for it in result["messages"]]
        yield [getattr(it, "artifact", None) for it in result["messages"]]
    assert "You are ada" in str(result) and "paid 5" in str(result)
