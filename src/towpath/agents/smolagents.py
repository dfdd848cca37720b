"""A smolagents agent as one node."""

import threading
from contextlib import nullcontext, suppress
from typing import Any

from towpath.agents import chat
from towpath.agents.streaming import Tokens
from towpath.agents.tools import as_text
from towpath.agents.usage import Price, Usage, charge, check_price
from towpath.core.errors import BudgetExceededError, InvalidFlowError
from towpath.core.limits import check_count
from towpath.execution.attempt import Attempt, running_attempt
from towpath.execution.runtime import writer_of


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

    def __call__(self, state: Any) -> dict[str, Any]:
        from smolagents import MultiStepAgent

        attempt, task = running_attempt("A SmolagentsNode"), _task_in(state)
        if not isinstance(self._agent, MultiStepAgent):
            return self._run(self._agent(), task, attempt)
        while not self._turn.acquire(timeout=0.1):
            attempt.check_wanted()
        try:
            return self._run(self._agent, task, attempt)
        finally:
            self._turn.release()

    def _run(self, agent: Any, task: str, attempt: Attempt) -> dict[str, Any]:
        from smolagents import (
            ActionStep,
            ChatMessageStreamDelta,
            FinalAnswerStep,
            PlanningStep,
            ToolCall,
        )

        most, tokens, write = self._max_steps or agent.max_steps, Tokens(), writer_of(attempt)
        events = agent.run(task, stream=True, max_steps=most)
        try:
            for event in events:
                attempt.check_wanted()
                if isinstance(event, ChatMessageStreamDelta):
                    tokens.tell(event.content)
                elif isinstance(event, ToolCall):
                    write({"tool": event.name, "arguments": event.arguments})
                elif isinstance(event, FinalAnswerStep):
                    answer = getattr(event.output, "to_raw", lambda it=event: it.output)()
                elif isinstance(event, ActionStep | PlanningStep):
                    tokens = Tokens()
                    self._end_step(event, most, attempt)
        finally:
            with suppress(RuntimeError):  # It yields its step once more as it is closed.
                events.close()
            events.close()
        return {"messages": [chat.assistant_message(as_text(answer))]}

    def _end_step(self, step: Any, most: int, attempt: Attempt) -> None:
        is_final, used = getattr(step, "is_final_answer", False), step.token_usage
        if step.model_output_message is None and getattr(step, "error", None) is None:
            return  # The model's call has raised, and that error comes next.
        with suppress(BudgetExceededError) if is_final else nullcontext():
            if used is not None:
                charge(attempt, Usage(used.input_tokens, used.output_tokens), self._price)
        if (number := getattr(step, "step_number", None)) is None:
            return
        writer_of(attempt)(
            {"step": number, "output": step.observations, "error": step.error and str(step.error)}
        )
        if number >= most and not is_final:  # It would go on to make an answer up.
            raise BudgetExceededError(
                f"{attempt.path!r} has used up its max_steps={most} with no final answer."
            )


def _task_in(state: Any) -> str:
    *earlier, last = chat.to_openai(chat.messages_in(state))
    lines = [f"{it['role']}: {chat.text_of(it)}" for it in earlier if chat.text_of(it)]
    story = "\n".join(["The conversation so far:", *lines, "", "Your task:", ""]) if lines else ""
    return story + chat.text_of(last)
