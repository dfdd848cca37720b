"""LangChain's `create_agent` on Towpath: it asks a person, and then charges a card exactly once.

    towpath run examples/cashier_agent.py --set messages="Charge order A1 for a canoe" --id sale

The model is a rule-based stand-in, unless MODEL names a real one, such as "openai:gpt-5". With
CRASH=1 the process kills itself at the worst moment: the bank has the money, and nothing says so.
"""

# ruff: noqa: E402 - LangChain is imported after the alias is installed.
import towpath.langgraph

towpath.langgraph.install()

import os
import re
import signal

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from shop import GOODS, Shop

from towpath import NOT_DONE, effect, get_runtime

shop = Shop("shop.db")


def price(item: str) -> int:
    """Look up the price of an item, in cents."""
    return GOODS[item][0]


def find_charge(key: str, order: str, cents: int) -> int:
    return shop.find_charge(key) or NOT_DONE


@effect(key=lambda order, cents: f"{order}:charge", reconcile=find_charge)
def charge(order: str, cents: int) -> int:
    """Charge the customer's card for an order, and return the number of the receipt."""
    shop.open()
    receipt = shop.charge(get_runtime().idempotency_key, order, "on file", cents)
    if os.environ.get("CRASH"):
        os.kill(os.getpid(), signal.SIGKILL)
    return receipt


class StandIn(BaseChatModel):
    """Looks up the price, charges it, and says how that went."""

    _llm_type = "stand-in"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **options):
        return ChatResult(generations=[ChatGeneration(message=self._reply(messages))])

    def _reply(self, messages):
        asked, last = next(it.text for it in reversed(messages) if it.type == "human"), messages[-1]
        order, item = re.search(r"[A-Z]\d+", asked), re.search("|".join(GOODS), asked)
        if not (order and item):
            return AIMessage(f"Name an order, such as A1, and one of {', '.join(GOODS)}.")
        if last.type == "human":
            name, arguments = "price", {"item": item[0]}
        elif last.name == "price":
            name, arguments = "charge", {"order": order[0], "cents": int(last.text)}
        elif last.status == "error":
            return AIMessage("Nothing was charged.")
        else:
            return AIMessage(f"Order {order[0]} is paid, with receipt {last.text}.")
        call = {"name": name, "args": arguments, "id": f"call-{len(messages)}"}
        return AIMessage("", tool_calls=[call])


agent = create_agent(
    os.environ.get("MODEL") or StandIn(),
    tools=[price, charge],
    middleware=[HumanInTheLoopMiddleware({"charge": True})],
    name="cashier",
)
