"""Flows to talk to, on a scripted model whose stream a test can hold up or break."""

import threading

from support.scripted_model import ScriptedModel, call
from towpath.agents import Agent

go_on, mended = threading.Event(), threading.Event()
refunded = []


def reply(messages):
    last = messages[-1]
    if last.type == "tool":
        return f"The tool said: {last.text}"
    tools = [name for name in ("lookup", "refund") if name in last.text]
    said = sum(it.type == "human" for it in messages)
    return [call(name, order="A1") for name in tools] or f"Reply {said} to {last.text} ends here"


class Model(ScriptedModel):
    """It stops before "ends" if it is told "slowly", and fails there if it is told "break"."""

    def _reply(self, messages, **options):
        return ScriptedModel(replies=[reply])._reply(messages, **options)

    def _stream(self, messages, *args, **options):
        for chunk in super()._stream(messages, *args, **options):
            if chunk.text == " ends":
                assert "slowly" not in messages[-1].text or go_on.wait(60)
                if "break" in messages[-1].text and not mended.is_set():
                    raise ValueError("the model is broken")
            yield chunk


def lookup(order: str):
    """Say where an order is."""
    return f"{order} is on its way"


def refund(order: str):
    """Pay an order back."""
    refunded.append(order)
    return f"{order} is refunded"


def support():
    """Return the agent, with all that an earlier test has done to it undone."""
    go_on.clear(), mended.clear(), refunded.clear()
    return Agent(Model(replies=[]), [lookup, refund], approve=["refund"], name="support")
