"""The input and the settings of a run that takes a person's next message."""

from typing import Any

from towpath.common.imports import if_imported
from towpath.core.plan import Plan
from towpath.engine.read.reader import RunReader
from towpath.engine.threads.messages import MESSAGES, items_in
from towpath.engine.threads.reader import ConversationReader
from towpath.journal.log.effects import read_effect_state


def takes_messages(plan: Plan) -> bool:
    """Return whether the flow is a graph that takes messages as input, and so can be talked to."""
    return plan.editor is not None and plan.sole_key is None and MESSAGES in plan.inputs


def input_with(
    plan: Plan, text: str, thread: ConversationReader | None, checkpoint: str | None
) -> dict[str, Any]:
    """Return the input that sends this text, after the thread's checkpoint if one is named.

    If a turn begins there, the text replaces its last message and the rest of its input stays.
    """
    stored = None if thread is None or checkpoint is None else thread.at(checkpoint)[1]
    pending = (stored and stored.checkpoint.input) or {}
    input = {key: value.load() for key, value in pending.items()}
    return input | {MESSAGES: [*items_in(input.get(MESSAGES))[:-1], _message(plan, text)]}


def settings_kept_from(run: RunReader) -> dict[str, Any]:
    """Return the config and the context of a run, which its thread's next message also gets."""
    settings = read_effect_state(run.log, run.id).settings_after(run.started())
    is_context_stored = (settings.get("context") or {}).get("value") is not None
    names = ("config", "context") if is_context_stored else ("config",)
    return {name: settings[name] for name in names if name in settings}


def _message(plan: Plan, text: str) -> Any:
    """Return a person's message in the form that the state's annotation asks for."""
    items = [option for part in plan.inputs[MESSAGES].type.parts for option in part.options]
    base = if_imported("langchain_core.messages.base", "BaseMessage") or ()
    if any(issubclass(kind, base) for item in items for kind in item.classes):
        from langchain_core.messages import HumanMessage

        return HumanMessage(text)
    is_text = bool(items) and all(item.kind == "str" for item in items)
    return text if is_text else {"role": "user", "content": text}
