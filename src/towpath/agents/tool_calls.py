"""An agent's task for one tool call, and what the model is told when that goes wrong."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from towpath.agents.approval import ask_about
from towpath.agents.chat import Message, ToolCall, tool_message
from towpath.agents.tools import Tool, as_text
from towpath.common.text import did_you_mean, listing
from towpath.core.errors import (
    BudgetExceededError,
    Fatal,
    IncompatibleFlowError,
    Retryable,
    SerializationError,
)
from towpath.core.superstep.commands import Command
from towpath.graph.nodes.base import BuiltInNode
from towpath.runtime.drivers.maybe_async import MaybeAsync
from towpath.runtime.tasks.api import error_of
from towpath.runtime.tasks.attempt import Attempt, running_attempt

_LONGEST_ERROR = 2000
_NOT_FOR_THE_MODEL = (BudgetExceededError, Fatal, IncompatibleFlowError, SerializationError)


class CallTool(BuiltInNode):
    """It is sent a call, as a dict."""

    def __init__(self, tool: Tool, needs_approval: bool) -> None:
        self._tool = tool
        self._needs_approval = needs_approval

    def _steps(self, state: Any, attempt: Attempt, is_async: bool) -> MaybeAsync[Any]:
        call, remarks = ToolCall(**state), []
        if (problem := self._problem_with(call)) is not None:
            return _told(
                call, f"The arguments are wrong: {problem}. Correct them, and call it again."
            )
        if self._needs_approval:
            verdict = ask_about(call, self._tool)
            if not verdict.is_approved:
                why = f" Their reason: {verdict.reason}" if verdict.reason else ""
                return _told(call, f"A person has refused this call, so it was not made.{why}")
            if verdict.arguments != call.arguments:
                remarks.append(f"A person changed the arguments to {as_text(verdict.arguments)}.")
                call = call._replace(arguments=verdict.arguments)
            remarks += [f"A person approved it, and said: {verdict.reason}"] * bool(verdict.reason)
        try:
            result = yield from self._tool.run(call, is_async)
        except Exception as error:
            if _has_effect_in_doubt(attempt):  # Only this task's own retry has the same key.
                raise Retryable(f"{type(error).__name__}: {error}") from error
            raise
        return _as_update(result, call, " ".join(remarks), attempt.task.input.state["messages"])

    def _problem_with(self, call: ToolCall) -> str | None:
        if not isinstance(call.arguments, dict):
            return "they are not a JSON object"
        return self._tool.problem_with(call.arguments)


def tell_of_error(sent: dict[str, Any]) -> dict[str, Any]:
    """A tool's fallback. As a failed attempt, its error also stays in the run's history."""
    attempt = running_attempt("A tool's fallback")
    caught = error_of(attempt)
    assert caught is not None and attempt.task.caught is not None
    failure = attempt.task.caught.failure
    if not is_for_the_model(failure.type, caught.error, attempt):
        raise caught.error
    return _told(ToolCall(**sent), f"{failure.type}: {failure.message[:_LONGEST_ERROR]}")


def is_for_the_model(name: str, error: BaseException, attempt: Attempt | None) -> bool:
    """Told of an effect in doubt, it might call that again, which would be under a new key."""
    is_fatal = any(isinstance(error, it) or name == it.__name__ for it in _NOT_FOR_THE_MODEL)
    return not is_fatal and not (attempt is not None and _has_effect_in_doubt(attempt))


def too_many(call: ToolCall, most: int) -> Message:
    return _told(call, f"This call was not made. One reply may have {most} calls.")["messages"][0]


def no_such_tool(call: ToolCall, names: Collection[str]) -> Message:
    others = f" The tools are {listing(names, most=50)}." if names else " There are no tools."
    return _told(
        call, f"There is no tool {call.name!r:.80}.{did_you_mean(call.name, names)}{others}"
    )["messages"][0]


def _told(call: ToolCall, problem: str) -> dict[str, Any]:
    return {"messages": [tool_message(call, f"Error: {problem}", is_error=True)]}


def _has_effect_in_doubt(attempt: Attempt) -> bool:
    flow, site = attempt.flow, attempt.site
    records = list(flow.run.effects.in_doubt.values())
    return any(tuple(record.intent.site[: len(site)]) == site for record in records)


def _as_update(result: Any, call: ToolCall, remark: str, history: list[Message]) -> Any:
    parts = result if isinstance(result, list) else [result]
    commands = [part for part in parts if isinstance(part, Command)]
    messages = [_with_remark(part, remark) for part in parts if not isinstance(part, Command)]
    if not commands:
        return {"messages": messages}
    has_reply = messages or any(
        isinstance(it.update, dict) and "messages" in it.update for it in commands
    )
    messages = messages if has_reply else [tool_message(call, "Done.")]
    return [*(_with_history(it, [*history, *messages]) for it in commands), {"messages": messages}]


def _with_history(command: Command[Any], history: list[Message]) -> Command[Any]:
    """A command to the parent is all that the parent gets of the agent's work."""
    update = command.update or {}
    if command.graph is None or not isinstance(update, dict):
        return command
    own = update.get("messages", [])
    return replace(
        command,
        update=update | {"messages": [*history, *(own if isinstance(own, list) else [own])]},
    )


def _with_remark(message: Message, remark: str) -> Message:
    if remark:
        fields: Any = message if isinstance(message, dict) else vars(message)
        old = fields["content"]
        fields["content"] = (
            f"{remark}\n{old}" if isinstance(old, str) else [{"type": "text", "text": remark}, *old]
        )
    return message
