"""A smolagents agent as one node."""

import threading
from contextlib import suppress
from typing import Any

from towpath.agents import chat
from towpath.agents.smolagents_parts import watched
from towpath.agents.streaming import Tokens
from towpath.agents.tools import as_text
from towpath.agents.usage import Price, check_price
from towpath.core.errors import BudgetExceededError, InvalidFlowError
from towpath.core.policies.limits import check_count
from towpath.runtime.tasks.api import runtime_of, writer_of
from towpath.runtime.tasks.attempt import Attempt, running_attempt
from towpath.system.extras import needing


class SmolagentsNode:
    """Gives the agent the state's messages as its task, and adds its answer to them.

    `agent` is an agent, whose calls then take turns, or a function that makes one for each call.
    """

    def __init__(
        self, agent: Any, *, max_steps: int | None = None, price: Price | None = None
    ) -> None:
        if not callable(agent):
            raise InvalidFlowError(
                f"Give a smolagents agent, or a function that makes one, not {agent!r:.60}."
            )
        check_price(price)
        self._agent = agent
        self._max_steps = None if max_steps is None else check_count(max_steps, "max_steps")
        self._price = price
        self._turn = threading.Lock()

    def __call__(self, messages: Any) -> dict[str, Any]:
        with needing("smolagents", "SmolagentsNode"):
            from smolagents import MultiStepAgent

        attempt, task = running_attempt("A SmolagentsNode"), _task_in(messages)
        if not isinstance(self._agent, MultiStepAgent):
            return self._run(self._agent(), task, attempt)
        while not self._turn.acquire(timeout=0.1):
            attempt.check_wanted()
        try:
            return self._run(self._agent, task, attempt)
        finally:
            self._turn.release()

    def _run(self, agent: Any, task: str, attempt: Attempt) -> dict[str, Any]:
        from smolagents import AgentGenerationError

        most = self._max_steps or agent.max_steps
        with watched(agent, attempt, self._price):
            events = agent.run(task, stream=True, max_steps=most)
            try:
                return {
                    "messages": [chat.assistant_message(as_text(_follow(events, most, attempt)))]
                }
            except AgentGenerationError as error:
                if isinstance(error.__cause__, BudgetExceededError):
                    raise error.__cause__ from None
                raise
            finally:
                with suppress(RuntimeError):  # It yields its step once more as it is closed.
                    events.close()
                events.close()


def _follow(events: Any, most: int, attempt: Attempt) -> Any:
    """Gives the final answer. A call is told before it is made, so raising here prevents it."""
    from smolagents import ActionStep, ChatMessageStreamDelta, FinalAnswerStep, ToolCall

    tokens, write = Tokens(), writer_of(attempt)
    for event in events:
        attempt.check_wanted()
        if isinstance(event, ChatMessageStreamDelta):
            tokens.tell(event.content)
        elif isinstance(event, ToolCall):
            code = event.arguments if event.name == "python_interpreter" else ""
            if event.name != "final_answer" and "final_answer(" not in code:
                runtime_of(attempt).spend()
            write({"tool": event.name, "arguments": event.arguments})
        elif isinstance(event, FinalAnswerStep):
            return event.output.to_raw() if hasattr(event.output, "to_raw") else event.output
        # A step with neither is one whose model has raised, and that error comes next.
        elif isinstance(event, ActionStep) and (event.model_output_message or event.error):
            tokens, error = Tokens(), event.error and str(event.error)
            write({"step": event.step_number, "output": event.observations, "error": error})
            if event.step_number >= most and not event.is_final_answer:  # It would make one up.
                break
    raise BudgetExceededError(
        f"{attempt.path!r} has used up its max_steps={most} with no final answer."
    )


def _task_in(state: Any) -> str:
    *earlier, last = chat.to_openai(chat.messages_in(state))
    lines = [f"{it['role']}: {chat.text_of(it)}" for it in earlier if chat.text_of(it)]
    story = "\n".join(["The conversation so far:", *lines, "", "Your task:", ""]) if lines else ""
    return story + chat.text_of(last)
