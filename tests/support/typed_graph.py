from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypedDict, assert_type

from towpath.langgraph.checkpoint.base import BaseCheckpointSaver
from towpath.langgraph.config import get_config
from towpath.langgraph.func import entrypoint, task
from towpath.langgraph.graph import END, START, MessagesState, StateGraph
from towpath.langgraph.graph.state import CompiledStateGraph
from towpath.langgraph.managed import RemainingSteps
from towpath.langgraph.runtime import Runtime
from towpath.langgraph.types import Command, Send, StreamWriter

if TYPE_CHECKING:
    from langchain_core.runnables import RunnableConfig

    # mypy --strict fails on an ignore that is not needed, so this misspelling must be caught.
    from towpath.langgraph.graph import StateGarph  # type: ignore[attr-defined]  # noqa: F401


class Question(TypedDict):
    name: str


class Answer(TypedDict):
    answer: str


class State(MessagesState, Question, Answer):
    parts: Annotated[list[str], operator.add]
    left: RemainingSteps


@dataclass
class Context:
    separator: str


def split(state: Question, config: RunnableConfig) -> Command[Literal["shout"]]:
    assert list(state) == ["name"]
    return Command(goto=[Send("shout", letter) for letter in state["name"]])


async def shout(letter: str, writer: StreamWriter) -> dict[str, list[str]]:
    return {"parts": [letter.upper()]}


def join(state: State, runtime: Runtime[Context]) -> Answer:
    separator = assert_type(runtime.context.separator, str)
    return {"answer": f"{''.join(state['parts'])}{separator}{state['left']} left"}


def build() -> CompiledStateGraph[State, Context, Question, Answer]:
    builder = StateGraph(State, Context, input_schema=Question, output_schema=Answer)
    builder.add_node(split).add_node(shout).add_node("join", join)
    builder.add_edge(START, "split").add_edge("shout", "join")
    return builder.add_conditional_edges("join", lambda state: END).compile()


@task
def double(n: int) -> int:
    return 2 * n


@entrypoint()
def doubling(n: int) -> int:
    return assert_type(double(n).result(), int)


def hardened(saver: BaseCheckpointSaver[str]) -> Any:
    assert_type(get_config(), "RunnableConfig")
    return StateGraph(State).compile(saver).with_retry()


def main() -> tuple[Answer, Any]:
    config: RunnableConfig = {"recursion_limit": 5}
    output = build().invoke({"name": "ada"}, config, context=Context(": "), version="v2")
    return assert_type(output.value, Answer), doubling.invoke(2)
