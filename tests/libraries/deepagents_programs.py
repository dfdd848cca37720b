"""Programs on deepagents, for `support.aliased`."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from deepagents import create_deep_agent
from deepagents.backends import CompositeBackend, FilesystemBackend, StateBackend, StoreBackend
from deepagents.backends.utils import create_file_data
from deepagents.middleware.filesystem import FilesystemMiddleware
from deepagents.middleware.rubric import RubricMiddleware
from deepagents.middleware.summarization import SummarizationMiddleware
from langchain.agents import create_agent
from langchain.agents.middleware import TodoListMiddleware
from langchain.agents.structured_output import ToolStrategy
from langchain.tools import ToolRuntime, tool
from pydantic import BaseModel
from support.aliased import durable_saver
from support.peers import THREAD
from support.scripted_model import call, scripted

ASK = {"messages": [{"role": "user", "content": "hi"}]}
APPROVE = {"decisions": [{"type": "approve"}]}
SKILL = "---\nname: haiku\ndescription: Writes haiku.\n---\nCount the syllables."


class Verdict(BaseModel):
    is_good: bool


@dataclass
class User:
    name: str


@tool
def dump() -> str:
    """Return more text than a prompt should hold."""
    return "a line of a long report\n" * 5000


@tool
def whoami(runtime: ToolRuntime[User]) -> str:
    """Say who the user is."""
    runtime.stream_writer("looking")
    return f"{runtime.context.name} on {runtime.config['configurable']['thread_id']}"


def _write(path, content):
    return call("write_file", f"write{path}", file_path=path, content=content)


def _read(path):
    return call("read_file", f"read{path}", file_path=path)


def _delegate(name):
    return call("task", f"task-{name}", subagent_type=name, description=f"Work, {name}.")


def _helper(name, *replies, **more):
    model = scripted(*replies, by_prompt=True)
    return {"name": name, "description": name, "system_prompt": name, "model": model, **more}


def _deep(side, *replies, **options):
    model = scripted(*replies, by_prompt=True)
    return model, create_deep_agent(model, checkpointer=durable_saver(side), **options)


def _texts(model):
    return [[it.text for it in prompt] for prompt in model.prompts]


def _file_work():
    edit = call("edit_file", file_path="/a.txt", old_string="one", new_string="two")
    looks = [call("ls", path="/"), call("grep", pattern="two"), call("glob", pattern="*.txt")]
    return [_write("/a.txt", "one"), edit, _read("/a.txt"), *looks, "Done."]


def files_in_the_state(side):
    _, agent = _deep(side, *_file_work(), _read("/a.txt"), "Still there.")
    yield side.invoke(agent, ASK)
    yield side.invoke(agent, ASK)
    yield side.history(agent)
    yield side.invoke(create_deep_agent(scripted(*_file_work())), ASK)


def every_stream_of_a_file_that_is_written(side):
    for modes in (["values", "updates"], "messages", ["tasks", "checkpoints"]):
        _, agent = _deep(side, _write("/a.txt", "one"), "It is written.")
        yield side.stream(agent, ASK, stream_mode=modes)


def files_that_are_written_at_once_and_then_deleted(side):
    both = [_write("/a.txt", "one"), _write("/b.txt", "two")]
    _, agent = _deep(side, both, call("delete", file_path="/a.txt"), "Done.")
    yield side.invoke(agent, ASK)


def a_long_result_is_moved_to_a_file(side):
    _, agent = _deep(side, call("dump"), "Done.", tools=[dump])
    yield side.invoke(agent, ASK)


def files_in_the_store_and_on_disk(side):
    store = side.InMemoryStore()
    with tempfile.TemporaryDirectory() as folder:
        routes = {
            "/memories/": StoreBackend(namespace=lambda runtime: (runtime.context.name,)),
            "/disk/": FilesystemBackend(root_dir=folder, virtual_mode=True),
        }
        paths = ("/memories/likes.txt", "/disk/report.txt", "/scratch.txt")
        _, agent = _deep(
            side,
            *(_write(path, "tea") for path in paths),
            *map(_read, paths),
            "Done.",
            backend=CompositeBackend(StateBackend(), routes),
            store=store,
            context_schema=User,
        )
        yield side.invoke(agent, ASK, context=User("ada"))
        yield store.search(("ada",)), Path(folder, "report.txt").read_text()


def to_dos(side):
    plans = [[{"content": "Plan", "status": it}] for it in ("in_progress", "completed")]
    calls = [call("write_todos", str(place), todos=it) for place, it in enumerate(plans)]
    _, agent = _deep(side, *calls, "Done.", middleware=[TodoListMiddleware()])
    yield side.stream(agent, ASK, stream_mode="updates")
    yield side.state(agent)


def a_sub_agent_shares_files_and_context(side):
    writer = _helper("writer", call("whoami"), _write("/draft.txt", "text"), "It is drafted.")
    for modes in (["updates", "custom"], "messages"):
        _, agent = _deep(
            side,
            *(_delegate("writer"), _read("/draft.txt"), "Done."),
            subagents=[writer],
            tools=[whoami],
            context_schema=User,
        )
        yield side.stream(agent, ASK, stream_mode=modes, subgraphs=True, context=User("ada"))
        yield side.state(agent).values


def sub_agents_at_once(side):
    plain = create_agent(scripted("I am compiled."), name="plain")
    helpers = [_helper(it, _write(f"/{it}.txt", it), f"{it} is done.") for it in "ab"]
    helpers.append({"name": "plain", "description": "plain", "runnable": plain})
    _, agent = _deep(side, [*map(_delegate, ("a", "b", "plain"))], "Done.", subagents=helpers)
    yield side.invoke(agent, ASK)


def a_write_is_approved_edited_or_rejected(side):
    other = {"name": "write_file", "args": {"file_path": "/b.txt", "content": "two"}}
    for decision in (
        {"type": "approve"},
        {"type": "edit", "edited_action": other},
        {"type": "reject"},
    ):
        _, agent = _deep(side, _write("/a.txt", "one"), "Done.", interrupt_on={"write_file": True})
        yield side.invoke(agent, ASK)
        yield side.state(agent)
        yield side.invoke(agent, side.Command(resume={"decisions": [decision]}))


def sub_agents_pause_for_approval(side):
    helpers = [_helper(it, _write(f"/{it}.txt", it), f"{it} is done.") for it in "ab"]
    options = {"subagents": helpers, "interrupt_on": {"write_file": True}}
    _, agent = _deep(side, [_delegate("a"), _delegate("b")], "Done.", **options)
    side.invoke(agent, ASK)
    state = side.state(agent)
    yield state
    for question in state.interrupts:
        yield side.invoke(agent, side.Command(resume={question.id: APPROVE})).get("files")
    yield side.state(agent).values, [len(it["model"].prompts) for it in helpers]


def a_new_message_instead_of_an_approval(side):
    model, agent = _deep(side, _write("/a.txt", "one"), "Fine.", interrupt_on={"write_file": True})
    side.invoke(agent, ASK)
    yield side.invoke(agent, {"messages": [("user", "Never mind.")]})
    yield _texts(model)


def a_long_conversation_is_summarized_into_a_file(side):
    backend, model = StateBackend(), scripted(*(f"Reply {it}." for it in range(5)))
    summarizer = SummarizationMiddleware(
        scripted(*["A summary."] * 5),
        backend=backend,
        trigger=("messages", 4),
        keep=("messages", 1),
    )
    agent = create_deep_agent(model, middleware=[summarizer], checkpointer=durable_saver(side))
    for turn in range(5):
        result = side.invoke(agent, {"messages": [("user", f"Question {turn}?")]})
        yield (
            result["messages"],
            [it["content"].count("Question") for it in result["files"].values()],
        )
    yield _texts(model)


def skills_and_memory_reach_the_prompt(side):
    texts = {"/skills/haiku/SKILL.md": SKILL, "/AGENTS.md": "The user likes tea."}
    files = {path: create_file_data(text) for path, text in texts.items()}
    replies = _read("/skills/haiku/SKILL.md"), "Done.", "Done again."
    model, agent = _deep(side, *replies, skills=["/skills/"], memory=["/AGENTS.md"])
    yield side.invoke(agent, ASK | {"files": files})
    yield side.invoke(agent, ASK)
    yield side.state(agent).values, _texts(model)
    assert all("Writes haiku" in it[0] and "likes tea" in it[0] for it in _texts(model))


def a_thread_is_edited_and_branched(side):
    _, agent = _deep(side, _write("/a.txt", "one"), "Done.", _read("/b.txt"), "Read.")
    side.invoke(agent, ASK)
    before = next(it for it in agent.get_state_history(THREAD) if it.next == ("tools",))
    side.update(agent, {"files": {"/b.txt": create_file_data("two")}})
    yield side.invoke(agent, ASK)
    yield side.invoke(agent, None, before.config)


def its_picture_and_schemas():
    agent = create_deep_agent(scripted(), interrupt_on={"write_file": True})
    yield sorted(map(tuple, agent.get_graph().edges))
    yield sorted(agent.nodes), sorted(agent.stream_channels), agent.nodes["tools"].bound.name
    yield [
        sorted(it["properties"])
        for it in (agent.get_input_jsonschema(), agent.get_output_jsonschema())
    ]


def a_sub_agent_inherits_the_config(side):
    seen = []

    @tool
    def look(runtime: ToolRuntime) -> str:
        """Look at the config."""
        config = runtime.config
        seen.append((config["tags"], config["recursion_limit"], sorted(config["metadata"].items())))
        seen.append([config["configurable"][it] for it in ("user", "ls_agent_type")])
        return "Seen."

    helper = _helper("looker", call("look"), "I have looked.", tools=[look])
    _, agent = _deep(side, _delegate("looker"), "Done.", subagents=[helper], name="lead")
    config = THREAD | {
        "tags": ["mine"],
        "metadata": {"tenant": "acme", "lc_versions": {"mine": "1"}},
        "recursion_limit": 77,
    }
    chunks = agent.stream(ASK, config, stream_mode="messages", subgraphs=True)
    yield [(it.get("ls_integration"), it.get("tags"), it["lc_agent_name"]) for _, (_, it) in chunks]
    yield seen


def a_forked_sub_agent_and_structured_answers(side):
    judge = _helper("judge", call("Verdict", is_good=True), response_format=ToolStrategy(Verdict))
    fork = {"name": "fork", "description": "", "mode": "fork", "model": scripted("I am a fork.")}
    replies = _delegate("judge"), _delegate("fork"), call("Verdict", is_good=False)
    _, agent = _deep(side, *replies, subagents=[judge, fork], response_format=ToolStrategy(Verdict))
    yield side.invoke(agent, ASK), _texts(fork["model"])
    yield side.state(agent).values


def an_answer_is_graded_and_written_again(side):
    grades = [
        call("GraderResponse", result=result, explanation="So.", criteria=[criterion])
        for result, criterion in (
            ("needs_revision", {"name": "rhyme", "passed": False, "gap": "None."}),
            ("satisfied", {"name": "rhyme", "passed": True}),
        )
    ]
    _, agent = _deep(
        side, "Prose.", "Verse.", middleware=[RubricMiddleware(model=scripted(*grades))]
    )
    yield side.stream(agent, ASK | {"rubric": "It rhymes."}, stream_mode=["updates", "custom"])
    yield side.state(agent).values


def a_picture_is_read_and_kept_out_of_the_thread(side):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "a.png").write_bytes(b"\x89PNG\r\n\x1a\n synthetic")
        backend = FilesystemBackend(root_dir=folder, virtual_mode=True)
        files = FilesystemMiddleware(backend=backend, offload_binary_content=True)
        model, agent = _deep(
            side, _read("/a.png"), "Seen.", "Again.", backend=backend, middleware=[files]
        )
        yield side.stream(agent, ASK, stream_mode=["updates", "values"])
        yield side.invoke(agent, ASK), side.state(agent).values, model.prompts[-1][1:]
