"""What Towpath must know of LangChain's `create_agent`: how to call it, and what it has used.

`create_agent` gives its graph a sync and an async function for the model, and likewise for the
calls of tools, even if a middleware has only one of the two hooks. The other function then calls
the hook of `AgentMiddleware` itself, which only raises. Trying one and then the other will not do,
since middleware around that hook may swallow the error or have side effects. So the hooks that each
function is composed of are looked up beforehand.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from towpath.common.imports import if_imported
from towpath.runtime.tasks.api import runtime_of
from towpath.runtime.tasks.attempt import Attempt

_FACTORY = "langchain.agents.factory"

Function = Callable[..., Any]


def is_model_node(sync: object, awaited: object) -> bool:
    """Return whether these are the two functions of the node in which an agent asks its model."""
    return _is_the_factory_s(sync) and _is_the_factory_s(awaited)


def _is_the_factory_s(function: object) -> bool:
    return inspect.isfunction(function) and function.__globals__.get("__name__") == _FACTORY


def lacks_hook(function: Function | None, name: str) -> bool:
    """Return whether the function calls this hook of a middleware that has not defined it."""
    base = if_imported("langchain.agents.middleware.types", "AgentMiddleware")
    if (undefined := getattr(base, name, None)) is None:
        return False
    pending: list[Any] = [function]
    seen = set()
    while pending:
        part = pending.pop()
        if inspect.isfunction(part) or inspect.ismethod(part):
            part = inspect.unwrap(part)  # LangSmith has wrapped each hook.
        if inspect.ismethod(part) and part.__func__ is undefined:
            return True
        if _is_the_factory_s(part) and part not in seen:
            seen.add(part)
            for cell in part.__closure__ or ():
                with suppress(ValueError):  # It has no value yet.
                    pending.append(cell.cell_contents)
    return False


def charge_for_replies(commands: Any, attempt: Attempt) -> None:
    """Count the tokens of the replies that the model's node has returned against the budgets."""
    if attempt.flow.machine.usage is None:
        return
    known = {it.id for it in attempt.task.input.state.get("messages", ())}
    updates = [it.update for it in commands if isinstance(getattr(it, "update", None), dict)]
    messages = [it for update in updates[:1] for it in update.get("messages", ())]
    used = [getattr(it, "usage_metadata", None) for it in messages if it.id not in known]
    if tokens := sum(it["input_tokens"] + it["output_tokens"] for it in used if it):
        runtime_of(attempt).spend(tokens=tokens)
