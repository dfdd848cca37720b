import subprocess
import sys

PROGRAM = """
import sys
sys.modules["langchain_core"] = sys.modules["pydantic"] = None
from towpath import START, InMemorySaver, MessagesState, StateGraph, add_messages

builder = StateGraph(MessagesState).add_node("a", lambda state: {"messages": [("ai", "hello")]})
graph = builder.add_edge(START, "a").compile(InMemorySaver())
config = {"configurable": {"thread_id": "1"}}
assert not list(graph.stream({"messages": "hi"}, config, stream_mode="messages"))
first, second = graph.get_state(config).values["messages"]
assert first == {"role": "user", "content": "hi", "id": first["id"]} and first["id"]
assert second["role"] == "assistant"
changes = [first | {"content": "new"}, {"role": "remove", "id": second["id"]}]
assert add_messages([first, second], changes) == changes[:1]
assert add_messages([first, second], {"type": "remove", "id": second["id"]}) == [first]
for needy, package in [
    (lambda: graph.as_tool(), "langchain-core"),
    (lambda: graph.invoke({"messages": []}, config | {"callbacks": [print]}), "langchain-core"),
    (graph.get_input_schema, "pydantic"),
]:
    try:
        needy()
    except ImportError as error:
        assert f"pip install {package}" in str(error), error
    else:
        sys.exit(f"It ran without {package}.")
"""


def test_messages_are_dicts_with_ids_and_the_rest_names_its_package():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
