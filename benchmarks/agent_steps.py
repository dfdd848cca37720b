"""The CPU time for a step of LangChain's `create_agent`, on LangGraph and under the alias.

The model is scripted and the one tool adds two numbers, and a step is a call of either. The floor
is the same calls from a plain loop, which on SQLite also commits a row for each message. Each
library has a process of its own, since the alias is for a whole process. They take turns, so that
a slow spell of the machine hits both.
"""

import compileall
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median

from folders import in_new_folder
from graph_workloads import LANGGRAPH, saver_of

ROUNDS = 9
TOOL_CALLS = (10, 50)  # In one run.
CALLS_A_ROUND = 100
STORES = {"No saver": "none", "SQLite": "sqlite"}


def model_and_tool():
    """The model counts up, with the tool, to the number that the first message names."""
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage
    from langchain_core.outputs import ChatGeneration, ChatResult
    from langchain_core.tools import tool

    class ScriptedModel(BaseChatModel):
        _llm_type = property(lambda self: "scripted")

        def bind_tools(self, tools, **settings):
            return self

        def _generate(self, messages, stop=None, run_manager=None, **settings):
            done, wanted = len(messages) // 2, int(messages[0].content)
            call = {"name": "add", "args": {"a": done, "b": 1}, "id": f"call-{done}"}
            reply = AIMessage("", tool_calls=[call]) if done < wanted else AIMessage("Done.")
            return ChatResult(generations=[ChatGeneration(message=reply)])

    @tool
    def add(a: int, b: int) -> int:
        """Add two numbers."""
        return a + b

    return ScriptedModel(), add


def timed(converse, calls):
    """Microseconds of CPU a step, on all threads. `converse` takes a thread's id and a question."""
    converse("warm-up", "1")
    runs, began = CALLS_A_ROUND // calls, time.process_time()
    conversations = [converse(str(number), str(calls)) for number in range(runs)]
    micros = (time.process_time() - began) / (runs * (2 * calls + 1)) * 1e6
    for messages in conversations:
        assert [it.content for it in messages[2::2]] == [str(n + 1) for n in range(calls)]
        assert messages[-1].content == "Done."
    return micros


def plain_loop(model, tool, store, calls, folder):
    from langchain_core.messages import HumanMessage

    def kept(message):
        if store:
            db.execute("INSERT INTO messages VALUES (?)", (message.content,))
        return message

    def converse(thread, question):
        messages = [HumanMessage(question)]
        while (reply := kept(model.invoke(messages))).tool_calls:
            messages += [reply, kept(tool.invoke(reply.tool_calls[0]))]
        return [*messages, reply]

    with closing(sqlite3.connect(folder / "runs.db", isolation_level=None)) as db:
        db.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE messages (text)"
        )
        return timed(converse, calls)


def agent_loop(model, tool, store, calls, folder):
    from langchain.agents import create_agent

    with saver_of(LANGGRAPH, store, folder) as saver:
        agent = create_agent(model, [tool], checkpointer=saver)
        options = {"durability": "sync"} if saver else {}

        def converse(thread, question):
            config = {"configurable": {"thread_id": thread}}
            return agent.invoke({"messages": [("user", question)]}, config, **options)["messages"]

        return timed(converse, calls)


def serve(library):
    """Answer each line of standard input, such as "agent sqlite 10", with one measurement."""
    if library == "towpath":
        import towpath.langgraph

        towpath.langgraph.install()
    model, tool = model_and_tool()
    for kind, store, calls in map(str.split, sys.stdin):
        loop = plain_loop if kind == "floor" else agent_loop
        work = partial(loop, model, tool, None if store == "none" else store, int(calls))
        print(in_new_folder(work), flush=True)


def started_on(library):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, __file__, library], **pipes)


def measure(child, *words):
    print(*words, file=child.stdin, flush=True)
    return float(child.stdout.readline())


def main():
    compileall.compile_dir(Path(__file__).parents[1] / "src", quiet=1)
    print("| Saver | Tool calls | Floor | Towpath | Over the floor | LangGraph | Ratio |")
    print("|---|---|---|---|---|---|---|")
    with started_on("towpath") as own, started_on("langgraph") as peer:
        turns = [(own, "floor"), (own, "agent"), (peer, "agent")]
        for title, calls in product(STORES, TOOL_CALLS):
            _, *rounds = (
                [measure(*turn, STORES[title], calls) for turn in turns] for _ in range(ROUNDS + 1)
            )
            floor, ours, theirs = (f"{median(it):,.0f} µs" for it in zip(*rounds, strict=True))
            over = median(ours / floor for floor, ours, _ in rounds)
            ratio = median(theirs / ours for _, ours, theirs in rounds)
            cells = title, calls, floor, ours, f"{over:.1f}×", theirs, f"{ratio:.1f}×"
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    if library := sys.argv[1:]:
        serve(*library)
    else:
        main()
