"""A customer service graph that answers in Chinese or English, and asks a person when it should.

    python examples/customer_service.py

shows streaming, a pause, an answer from another process, and time travel. To use a real model, call
`build_graph(model)` with any LangChain chat model, or install `langchain` and set
CUSTOMER_SERVICE_MODEL to a name such as "openai:gpt-4.1". The orders are synthetic.
"""

import json
import os
import re
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any, Literal

from customer_service_stand_in import RuleBasedModel
from langchain_core.exceptions import OutputParserException
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, SystemMessage
from langchain_core.output_parsers import JsonOutputParser
from pydantic import BaseModel

from towpath import END, START, Engine, MessagesState, SqliteSaver, StateGraph, interrupt

INTENTS = ("order", "refund", "complaint", "human", "other")
REFUND_LIMIT = 500
ORDERS = [
    ("A1001", "Kettle", "shipped", 39.0),
    ("A1002", "Canoe", "delivered", 899.0),
    ("A1003", "Lantern", "processing", 24.5),
]


class State(MessagesState, total=False):
    intent: str
    language: Literal["zh", "en"]
    entities: dict[str, Any]
    order: dict[str, Any] | None
    draft: str
    escalation: str | None


class Review(BaseModel, extra="forbid"):
    """Approve the draft, or give the reply to send in its place."""

    approve: bool
    reply: str | None = None


class Desk:
    """The graph's nodes."""

    def __init__(self, model: BaseChatModel, orders: str | os.PathLike[str]) -> None:
        self._model = model
        self._quiet = model.with_config(tags=["nostream"])
        self._orders = orders

    def recognise_intent(self, state: State) -> dict[str, Any]:
        message = state["messages"][-1]
        task = f"Classify the customer's message. Answer with one word of: {', '.join(INTENTS)}."
        words = re.findall(
            "[a-z]+", self._quiet.invoke([SystemMessage(task), message]).text.lower()
        )
        return {
            "intent": next((word for word in words if word in INTENTS), "other"),
            "language": "zh" if re.search("[\u4e00-\u9fff]", message.text) else "en",
            "order": None,
        }

    def extract_entities(self, state: State) -> dict[str, Any]:
        task = 'Extract the order number. Answer with JSON alone: {"order_id": "A1001" or null}.'
        try:
            found = (self._quiet | JsonOutputParser()).invoke(
                [SystemMessage(task), state["messages"][-1]]
            )
        except OutputParserException:
            found = None
        order_id = found.get("order_id") if isinstance(found, dict) else None
        # A later message of the conversation need not repeat the number.
        return {
            "entities": {"order_id": str(order_id).upper()}
            if order_id
            else state.get("entities", {})
        }

    def look_up_order(self, state: State) -> dict[str, Any]:
        with closing(open_orders(self._orders)) as db:
            query = "SELECT * FROM orders WHERE id = ?"
            row = db.execute(query, (state["entities"].get("order_id"),)).fetchone()
        return {"order": row and dict(row)}

    def write_reply(self, state: State) -> dict[str, Any]:
        facts = {key: state[key] for key in ("language", "intent", "entities", "order")}
        task = f"Reply briefly, in the customer's language, from these facts:\n{json.dumps(facts)}"
        return {"draft": self._model.invoke([SystemMessage(task), *state["messages"]]).text}

    def decide_escalation(self, state: State) -> dict[str, Any]:
        amount = (state["order"] or {}).get("amount", 0)
        if state["intent"] == "refund" and amount > REFUND_LIMIT:
            return {"escalation": f"a refund of over {REFUND_LIMIT}"}
        reasons = {"complaint": "a complaint", "human": "the customer asks for a person"}
        return {"escalation": reasons.get(state["intent"])}

    def wait_for_person(self, state: State) -> dict[str, Any]:
        case = {"why": state["escalation"], "customer": state["messages"][-1].text}
        review = interrupt(case | {"draft": state["draft"]}, response_schema=Review)
        holding = {"zh": "专员会尽快与您联系。", "en": "A colleague will contact you shortly."}
        return {
            "draft": review.reply
            or (state["draft"] if review.approve else holding[state["language"]])
        }

    def send_reply(self, state: State) -> dict[str, Any]:
        return {"messages": [AIMessage(state["draft"])]}


def is_about_an_order(state: State) -> Literal["look_up_order", "write_reply"]:
    return "look_up_order" if state["intent"] in ("order", "refund") else "write_reply"


def needs_a_person(state: State) -> Literal["wait_for_person", "send_reply"]:
    return "wait_for_person" if state["escalation"] else "send_reply"


def build_graph(model=None, checkpointer=None, orders=":memory:"):
    """`orders` is a SQLite file. If it has no table of orders, it is given the synthetic one."""
    desk = Desk(model or configured_model(), orders)
    builder = StateGraph(State).add_sequence([desk.recognise_intent, desk.extract_entities])
    builder.add_sequence([desk.look_up_order, desk.write_reply, desk.decide_escalation])
    builder.add_sequence([desk.wait_for_person, desk.send_reply])
    builder.add_edge(START, "recognise_intent").add_edge("send_reply", END)
    builder.add_conditional_edges("extract_entities", is_about_an_order)
    builder.add_conditional_edges("decide_escalation", needs_a_person)
    return builder.compile(checkpointer, name="customer_service")


def configured_model() -> BaseChatModel:
    if name := os.environ.get("CUSTOMER_SERVICE_MODEL"):
        from langchain.chat_models import init_chat_model

        return init_chat_model(name)
    print("No model is configured, so a rule-based stand-in answers.", file=sys.stderr)
    return RuleBasedModel()


def open_orders(path: str | os.PathLike[str]) -> sqlite3.Connection:
    db = sqlite3.connect(path)
    db.row_factory = sqlite3.Row
    with db:
        db.execute("BEGIN IMMEDIATE")
        if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'orders'").fetchone():
            db.execute("CREATE TABLE orders (id TEXT PRIMARY KEY, item, status, amount)")
            db.executemany("INSERT INTO orders VALUES (?, ?, ?, ?)", ORDERS)
    return db


def say(graph, text: str, config: dict[str, Any]) -> None:
    print(f"\nCustomer: {text}\nDraft:    ", end="")
    for token, about in graph.stream(
        {"messages": [("user", text)]}, config, stream_mode="messages"
    ):
        if about["langgraph_node"] == "write_reply":
            print(token.text, end="", flush=True)
    print()


def demo(folder: Path) -> None:
    db = folder / "runs.db"
    graph = build_graph(checkpointer=SqliteSaver(db), orders=folder / "orders.db")
    english, chinese = ({"configurable": {"thread_id": name}} for name in ("ada", "li"))

    print("1. Streaming")
    say(graph, "Where is my order A1001?", english)

    print("\n2. A pause")
    say(graph, "订单A1002我要退款", chinese)
    [question] = graph.get_state(chinese).interrupts
    print(f"Waiting for a person: {question.value['why']}")

    print("\n3. An answer from another process")
    with Engine(db) as engine:
        [run] = engine.runs(status="waiting")
    answer = ["answer", run.id, '{"approve": true}', "--by", "supervisor", "--db", str(db)]
    subprocess.run([sys.executable, "-m", "towpath", *answer], check=True, capture_output=True)
    print(f"Sent:     {graph.invoke(None, chinese)['messages'][-1].text}")

    print("\n4. Time travel: what if the order had been A1003?")
    before = next(it for it in graph.get_state_history(english) if it.next == ("look_up_order",))
    fork = graph.update_state(before.config, {"entities": {"order_id": "A1003"}})
    print(f"Sent:     {graph.invoke(None, fork)['messages'][-1].text}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        demo(Path(scratch))
else:
    graph = build_graph()  # For the towpath command.
