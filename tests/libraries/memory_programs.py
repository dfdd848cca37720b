"""Programs on langmem and trustcall, for `support.aliased`.

With `durability="sync"`, LangGraph fails in the graph that trustcall runs with no checkpointer.
"""

import re
from typing import Any

from langchain.agents import create_agent
from langgraph.graph import MessagesState
from langgraph.prebuilt import create_react_agent
from langmem import (
    ReflectionExecutor,
    create_manage_memory_tool,
    create_memory_manager,
    create_memory_store_manager,
    create_prompt_optimizer,
    create_search_memory_tool,
)
from langmem.short_term import SummarizationNode
from pydantic import BaseModel
from support.aliased import durable_saver
from support.peers import THREAD
from support.scripted_model import call, scripted
from trustcall import create_extractor

ASK = {"messages": [{"role": "user", "content": "I like tea."}]}
OF_THE_USER = ("memories", "{user}")


class Person(BaseModel):
    name: str
    age: int


class Summarized(MessagesState):
    context: dict[str, Any]
    summarized_messages: list


def _store(side):
    def embed(texts):
        return [[1.0, float("tea" in text)] for text in texts]

    return side.InMemoryStore(index={"dims": 2, "embed": embed})


def _memories(store):
    return [(it.namespace, it.value) for it in store.search(("memories",))]


def _remembers(text="Likes tea."):
    return create_memory_store_manager(
        scripted(call("Memory", content=text)), namespace=OF_THE_USER
    )


def _patch(id, path, value, tool="PatchDoc"):
    patches = [{"op": "replace", "path": path, "value": value}]
    return call(tool, json_doc_id=id, planned_edits="Mend it.", patches=patches)


def an_agent_keeps_and_finds_memories(side):
    tools = [create_manage_memory_tool(OF_THE_USER), create_search_memory_tool(OF_THE_USER)]
    for build in (create_react_agent, create_agent):
        keep, find = call("manage_memory", content="Likes tea."), call("search_memory", query="tea")
        store = _store(side)
        agent = build(
            scripted(keep, find, "Noted."), tools, store=store, checkpointer=durable_saver(side)
        )
        messages = side.invoke(agent, ASK)["messages"]
        yield [it.text.partition("created_at")[0] for it in messages], _memories(store)


def a_manager_uses_the_store_of_its_entrypoint(side):
    store, manager = _store(side), _remembers()

    def sync(input):
        return manager.invoke(input), [it.value for it in manager.search(query="tea")]

    async def awaited(input):
        return await manager.ainvoke(input), [it.value for it in await manager.asearch(query="tea")]

    flow = side.entrypoint(durable_saver(side), store=store)(awaited if side.is_async else sync)
    yield side.invoke(flow, ASK, durability="async"), _memories(store)


def a_manager_by_itself(side):
    store, model = _store(side), scripted(call("Person", name="Ada", age=36))
    manager = create_memory_store_manager(
        model, schemas=[Person], namespace=OF_THE_USER, store=store
    )
    yield side.call(manager, "invoke", ASK, THREAD), _memories(store)
    yield [it.value for it in manager.search(config=THREAD)]
    bare = create_memory_manager(scripted(call("Memory", content="Likes tea.")))
    yield side.call(bare, "invoke", ASK)


def a_manager_starts_from_a_default(side):
    store, default = _store(side), Person(name="Nobody", age=0)
    manager = create_memory_store_manager(
        scripted("Nothing new."),
        schemas=[Person],
        default=default,
        namespace=OF_THE_USER,
        store=store,
    )
    yield manager.search(config=THREAD)
    yield side.call(manager, "invoke", ASK, THREAD), _memories(store)
    manager.put("0", {"kind": "Person", "content": {"name": "Ada", "age": 36}}, config=THREAD)
    item = store.get(("memories", "ada"), "0")
    yield item, side.Item(**item.dict()) == item


def a_manager_reflects_after_its_task_has_ended(side):
    for is_given in (True, False):
        store, futures = _store(side), []
        with ReflectionExecutor(_remembers(), store=store if is_given else None) as executor:

            def chat(state, executor=executor, futures=futures):
                futures.append(executor.submit(ASK, after_seconds=0.05))

            graph = side.saved(side.graph(">chat", chat=chat), store=store)
            yield side.stream(
                graph, {"log": []}, stream_mode=["updates", "messages"], durability="async"
            )
            yield futures[0].exception(), _memories(store), len(side.history(graph))


def a_summary_is_kept_in_the_state(side):
    summarize = SummarizationNode(
        model=scripted(*["So far, tea."] * 4),
        token_counter=len,
        max_tokens=4,
        max_tokens_before_summary=3,
        max_summary_tokens=1,
    )
    reply = lambda state: {"messages": [("ai", f"I see {len(state['summarized_messages'])}.")]}  # noqa: E731
    builder = side.graph(
        ">summarize", "summarize>reply", schema=Summarized, summarize=summarize, reply=reply
    )
    graph = builder.compile(durable_saver(side))
    for _ in range(4):
        result = side.invoke(graph, ASK)
        summary = result.pop("context", {}).get("running_summary")
        yield result, summary and (summary.summary, len(summary.summarized_message_ids))


def a_prompt_is_optimized(side):
    reply = call("GeneralResponse", logic="Be brief.", update_prompt=True, new_prompt="Be brief.")
    optimizer = create_prompt_optimizer(scripted(reply), kind="prompt_memory")
    given = {"trajectories": [(ASK["messages"], "Too long.")], "prompt": "Talk."}
    yield side.call(optimizer, "invoke", given)


def an_extractor_mends_a_call_that_is_not_valid(side):
    mend = _patch("call-Person", "/age", 36, "PatchFunctionErrors")
    model = scripted(call("Person", name="Ada", age="old"), mend)
    result = side.call(create_extractor(model, tools=[Person]), "invoke", "Ada is 36.")
    yield result, model.offered
    assert result["responses"] == [Person(name="Ada", age=36)]


def an_extractor_updates_and_inserts_within_a_node(side):
    def remember(state):
        model = scripted([_patch("0", "/age", 37), call("Person", name="Bob", age=9)])
        extractor = create_extractor(model, tools=[Person], enable_inserts=True)
        existing = [("0", "Person", {"name": "Ada", "age": 36})]
        result = extractor.invoke(ASK | {"existing": existing})
        return {"log": [result["responses"], result["response_metadata"], result["attempts"]]}

    builder = side.graph(">remember", remember=remember)
    graph = builder.compile(durable_saver(side))
    yield side.stream(graph, {"log": []}, subgraphs=True, durability="async")
    yield side.state(graph).values


def an_extractor_mends_a_patch_in_several_tries(side):
    mends = [_patch("call-PatchDoc", "/age", it, "PatchFunctionErrors") for it in ("older", 38)]
    for attempts in (2, 3):
        extractor = create_extractor(
            scripted(_patch("Person", "/age", "old"), *mends), tools=[Person]
        )
        given = ASK | {"existing": {"Person": {"name": "Ada", "age": 36}}}
        yield side.call(extractor, "invoke", given, {"configurable": {"max_attempts": attempts}})


def an_extractor_deletes_and_streams(side):
    model = scripted(*[call("RemoveDoc", json_doc_id="0")] * 2)
    extractor = create_extractor(model, tools=[Person], enable_deletes=True)
    given = ASK | {"existing": [("0", "Person", {"name": "Ada", "age": 36})]}
    yield side.call(extractor, "invoke", given)
    yield side.stream(extractor, given)


def a_manager_updates_what_it_has_stored(side):
    store = _store(side)
    store.put(("memories", "ada"), "0", {"kind": "Person", "content": {"name": "Ada", "age": 36}})

    def reply(messages):
        return _patch(re.search(r"<instance id=(\w+)", messages[0].text)[1], "/age", 37)

    manager = create_memory_store_manager(
        scripted(reply), schemas=[Person], namespace=OF_THE_USER, store=store
    )
    side.call(manager, "invoke", ASK, THREAD)
    yield _memories(store), manager.get("0", config=THREAD)
    assert store.get(("memories", "ada"), "0").value["content"]["age"] == 37
