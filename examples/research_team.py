"""A research team: a supervisor, two agents side by side, a reviewer, and a person's last word.

    towpath run examples/research_team.py --set question="How long is the Wend Canal?" --id wend
    towpath answer wend true && towpath resume wend examples/research_team.py

The sources are synthetic, and disagree. A rule-based stand-in plays the model unless RESEARCH_MODEL
names one at OpenAI, or at the server in OPENAI_BASE_URL.
"""

import json
import os
from typing import Annotated, Any, TypedDict

from pydantic import BaseModel
from research_team_stand_in import stand_in

from towpath import END, START, Budget, StateGraph, interrupt
from towpath.agents import Agent, OpenAIChat, Router

MOST_RETURNS = 2
ARCHIVE = [
    {"topic": "length", "claim": "41 miles", "source": "Act of Parliament", "year": 1793},
    {"topic": "opened", "claim": "in 1801", "source": "Company minutes", "year": 1801},
]
SURVEYS = [
    {"topic": "length", "claim": "38 miles", "source": "Boat survey", "year": 2019},
    {"topic": "locks", "claim": "27", "source": "Lock census", "year": 2021},
]


class Finding(BaseModel):
    topic: str
    claim: str
    source: str
    year: int


class Briefs(BaseModel):
    historian: str
    surveyor: str


def newest_wins(known: dict[str, Finding], new: dict[str, Finding]) -> dict[str, Finding]:
    """Both agents may write one topic in one step. The outcome does not depend on who is first."""
    ranked = sorted([*known.values(), *new.values()], key=lambda it: (it.year, it.source, it.claim))
    return dict(sorted({finding.topic: finding for finding in ranked}.items()))


class Question(TypedDict):
    question: str


class State(Question, total=False):
    briefs: Briefs
    findings: Annotated[dict[str, Finding], newest_wins]
    report: str
    rounds: int
    approved: bool


def search_archive(topic: str) -> list[dict]:
    """Search the canal company's papers.

    Args:
        topic: One word, such as length, opened or locks.
    """
    return [record for record in ARCHIVE if record["topic"] == topic.lower()]


def search_surveys(topic: str) -> list[dict]:
    """Search recent surveys of the canal.

    Args:
        topic: One word, such as length, opened or locks.
    """
    return [record for record in SURVEYS if record["topic"] == topic.lower()]


def researcher(model: Any, name: str, tool: Any):
    agent = Agent(
        model,
        [tool],
        name=name,
        instructions=f"You are a {name}. Report only what your tool finds.",
        max_steps=6,
        answer_type=list[Finding],
    )

    def research(state: State) -> dict[str, Any]:
        found = agent.invoke({"messages": getattr(state["briefs"], name)})["answer"]
        return {"findings": newest_wins({}, dict(enumerate(found)))}

    return research


def situation(state: State) -> str:
    return json.dumps({"question": state["question"], "report": state.get("report", "")})


def write(state: State) -> dict[str, Any]:
    lines = (
        f"{it.topic}: {it.claim} ({it.source}, {it.year})" for it in state["findings"].values()
    )
    return {"report": "\n".join(lines)}


def approve(state: State) -> dict[str, Any]:
    case = {"question": state["question"], "report": state["report"], "rounds": state["rounds"]}
    return {"approved": interrupt(case, response_schema=bool)}


def build_graph(model: Any):
    planner = Agent(
        model,
        name="supervisor",
        instructions="You supervise a historian and a surveyor. Brief each on what is missing.",
        answer_type=Briefs,
    )

    def supervisor(state: State) -> dict[str, Any]:
        briefs = planner.invoke({"messages": situation(state)})["answer"]
        return {"briefs": briefs, "rounds": state.get("rounds", 0) + 1}

    reviewer = Router(
        model,
        {"approve": "the report is complete", "supervisor": "it needs more research"},
        instructions="You review a report on a canal.",
        prompt=situation,
        guard=lambda state, target: target == "approve" or state["rounds"] <= MOST_RETURNS,
        default="approve",
    )
    team = (
        StateGraph(State, input_schema=Question).add_node(supervisor).add_edge(START, "supervisor")
    )
    for name, tool in {"historian": search_archive, "surveyor": search_surveys}.items():
        team.add_node(name, researcher(model, name, tool)).add_edge("supervisor", name)
    team.add_sequence([write, ("reviewer", reviewer)]).add_edge(["historian", "surveyor"], "write")
    team.add_node(approve).add_edge("approve", END)
    return team.compile(name="research_team", budget=Budget(tokens=100_000))


graph = build_graph(OpenAIChat(name) if (name := os.environ.get("RESEARCH_MODEL")) else stand_in)
