"""What Towpath does as LangGraph does only under the alias, or has only there."""

import asyncio
from typing import Annotated, Any, TypedDict

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langchain_core.tracers.run_collector import RunCollectorCallbackHandler
from langgraph import errors
from langgraph.cache.memory import InMemoryCache
from langgraph.checkpoint.base import EmptyChannelError, SerializerProtocol
from langgraph.prebuilt import InjectedStore, create_react_agent
from support.scripted_model import call, scripted


def a_trace_policy_changes_only_traces_and_cannot_fail_a_run(lg):
    class Listener(BaseCallbackHandler):
        def on_chain_start(self, serialized, inputs, **_):
            heard.append(inputs)

        def on_chain_end(self, outputs, **_):
            heard.append(outputs)

    async def events():
        return [it["data"] async for it in graph.astream_events({"n": 1}) if it["name"] == "a"]

    for process in (lg.omit_payload, lambda value: 1 / 0):
        policy = lg.TracePolicy(process_inputs=process, process_outputs=process)
        graph = lg.graph(">a", a=(lambda state: {"n": 2}, {"trace_policy": policy})).compile()
        tracer, heard = RunCollectorCallbackHandler(), []
        yield lg.invoke(graph, {"n": 1}, {"callbacks": [tracer, Listener()]})
        yield heard, [(it.inputs, it.outputs) for it in tracer.traced_runs[0].child_runs]
        yield asyncio.run(events())


def messages_in_a_delta_channel_get_ids(lg):
    class Batched(TypedDict):
        items: Annotated[list, lg.DeltaChannel(lambda old, writes: [*old, *writes])]

    def writes():
        said = {"role": "user", "content": "hi"}
        yield from (said, [said, {"type": "ai", "content": "ho"}], AIMessage("a"), [AIMessage("a")])
        yield [{"type": "remove", "id": "old", "content": ""}, said | {"id": "kept"}]
        yield from ("text", [["user", "hi"], {"type": "user"}, {"role": "admin", "content": 1}])

    for given, written in zip(writes(), writes(), strict=True):
        graph = lg.saved(lg.graph(">a", schema=Batched, a=lambda _, it=written: {"items": it}))
        yield lg.stream(graph, {"items": given}, stream_mode=["updates", "values"])
        yield lg.state(graph).values
    replaced = lg.Overwrite([AIMessage("a")])
    yield lg.invoke(lg.graph(">a", schema=Batched, a=lambda _: {"items": replaced}).compile(), {})


def an_agent_refuses_a_model_that_has_other_tools():
    one, two = (tool(name, description="Does it.")(lambda: "") for name in ("one", "two"))
    search = {"type": "web_search"}
    for bound in ([one], [two], [one, two], [one, search]):
        for given in ([], [one], [one, search]):
            try:
                yield create_react_agent(scripted().bind_tools(bound), given).name
            except ValueError:
                yield "refused"


def a_tool_node_outside_a_graph_takes_the_runtime_of_its_config(lg):
    @tool
    def recall(store: Annotated[Any, InjectedStore()]) -> str:
        """Recall."""
        return store.get(("notes",), "a").value["text"]

    (store := lg.InMemoryStore()).put(("notes",), "a", {"text": "kept"})
    runtime = lg.Runtime(store=store, execution_info=lg.ExecutionInfo("c", "", "t"))
    config = {"configurable": {"__pregel_runtime": runtime}}
    asked = [AIMessage("", tool_calls=[call("recall")])]
    yield lg.call(lg.ToolNode([recall]), "invoke", asked, config)


def the_errors_that_libraries_import():
    yield {it.name: it.value for it in errors.ErrorCode}
    text = errors.create_error_message(
        message="Bad.", error_code=errors.ErrorCode.MULTIPLE_SUBGRAPHS
    )
    yield text.startswith("Bad.\n"), text.endswith("MULTIPLE_SUBGRAPHS")
    yield errors.EmptyChannelError is EmptyChannelError, issubclass(errors.TaskNotFound, Exception)


def a_cache_takes_a_serializer_of_the_program_s_own():
    class AsText(SerializerProtocol):
        def dumps_typed(self, value):
            return "text", value.encode()

        def loads_typed(self, typed):
            return typed[1].decode().upper()

    cache, key = InMemoryCache(serde=AsText()), (("a",), "b")
    cache.set({key: ("kept", None)})
    yield cache.get([key])[key]
