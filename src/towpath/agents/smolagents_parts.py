"""For one call, a smolagents agent's models are metered, and its tools see the task's context."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import copy_context
from typing import Any

from towpath.agents.usage import Price, Usage, charge
from towpath.core.errors import BudgetExceededError
from towpath.runtime.tasks.api import runtime_of
from towpath.runtime.tasks.attempt import Attempt


@contextmanager
def watched(agent: Any, attempt: Attempt, price: Price | None) -> Iterator[None]:
    """So are those of the agents that it manages."""
    model, tools = agent.model, agent.tools
    agent.model = _Metered(model, attempt, price)
    agent.tools = {name: _InContext(tool) for name, tool in tools.items()}
    try:
        with ExitStack() as stack:
            for managed in agent.managed_agents.values():
                if not isinstance(managed.model, _Metered):
                    stack.enter_context(watched(managed, attempt, price))
            yield
    finally:
        agent.model, agent.tools = model, tools


class _Standing:
    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


class _InContext(_Standing):
    """A `CodeAgent` calls its tools on a thread of its own, where an effect would find no task."""

    def __init__(self, tool: Any) -> None:
        super().__init__(tool)
        self._context = copy_context()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._context.copy().run(self._real, *args, **kwargs)


class _Metered(_Standing):
    def __init__(self, model: Any, attempt: Attempt, price: Price | None) -> None:
        super().__init__(model)
        self._attempt = attempt
        self._price = price

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        self._check()
        return self._charged(self._real.generate(*args, **kwargs))

    __call__ = generate

    def generate_stream(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        self._check()
        return map(self._charged, self._real.generate_stream(*args, **kwargs))

    def _check(self) -> None:
        self._attempt.check_wanted()
        runtime_of(self._attempt).spend()

    def _charged(self, reply: Any) -> Any:
        if (used := reply.token_usage) is not None:
            with suppress(BudgetExceededError):  # It may be the final answer.
                charge(self._attempt, Usage(used.input_tokens, used.output_tokens), self._price)
        return reply
