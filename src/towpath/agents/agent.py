"""`Agent`: a state graph in which each model call and each tool call is a task of its own.

So all that holds for tasks holds for them: they are recorded, retried, cancelled and budgeted.
"""

import inspect
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from towpath.agents import chat
from towpath.agents.answers import AnswerCheck
from towpath.agents.models import Model
from towpath.agents.outages import MODEL_RETRY
from towpath.agents.tool_calls import CallTool, no_such_tool, report_error, too_many
from towpath.agents.tools import FunctionTool, Tool
from towpath.agents.usage import Price
from towpath.common.callables import without_partials
from towpath.common.text import did_you_mean, listing
from towpath.compat.emitter import subscriptions_of
from towpath.compat.subscription import MessagesSubscription, Subscription
from towpath.core.errors import BudgetExceededError, InvalidFlowError, NodeTimeoutError
from towpath.core.policies.budget import Budget
from towpath.core.policies.limits import check_count
from towpath.core.policies.retry import Policies, retry_policy
from towpath.core.policies.timeout import Timeout
from towpath.core.superstep.commands import END, START, Command, Send
from towpath.flow import AGENT_NAME
from towpath.graph.builder import StateGraph
from towpath.graph.compiled import CompiledStateGraph
from towpath.graph.history.savers import Checkpointer
from towpath.graph.nodes.base import BuiltInNode
from towpath.graph.state.messages import MessagesState
from towpath.runtime.drivers.maybe_async import MaybeAsync
from towpath.runtime.effects.declare import Effect
from towpath.runtime.tasks.attempt import Attempt
from towpath.store.base import BaseStore

BEGIN, MODEL, ANSWER = "begin", "model", "answer"

_MOST_CALLS = 64
_TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


class _Answered(MessagesState):
    """The output of an agent that has an `answer_type`."""

    answer: Any


class _State(MessagesState):
    """An agent's state, which counts the model's calls and the repairs in the present run."""

    agent_steps: int
    agent_repairs: int


class Agent(CompiledStateGraph[Any, Any, Any, Any]):
    """Asks the model, calls the tools that it names, and asks again, until it names none.

    `max_steps` bounds the model's calls in one run. Past it, or past `budget`, the agent fails with
    `BudgetExceededError`. `timeout` and `retry_policy` are for each call of the model.
    """

    def __init__(
        self,
        model: Any,
        tools: Iterable[Any] = (),
        *,
        instructions: str | None = None,
        max_steps: int = 10,
        budget: Budget | None = None,
        price: Price | None = None,
        approve: Iterable[str | Callable[..., Any]] = (),
        answer_type: Any = None,
        max_repairs: int = 2,
        retry_policy: Policies = MODEL_RETRY,
        timeout: Timeout = None,
        tool_timeout: Timeout = None,
        name: str = AGENT_NAME,
        version: str | int | None = None,
        checkpointer: Checkpointer = None,
        store: BaseStore | None = None,
    ) -> None:
        if not isinstance(instructions, str | None):
            raise InvalidFlowError(f"instructions must be text, not {instructions!r:.60}.")
        by_name, check = _tools_by_name(tools), None
        check_count(max_repairs, "max_repairs", least=0)
        output = MessagesState if answer_type is None else _Answered
        builder = StateGraph[Any, Any, Any, Any](
            _State, input_schema=MessagesState, output_schema=output
        )
        if answer_type is not None:
            check = AnswerCheck(answer_type, max_repairs, MODEL)
            builder.add_node(ANSWER, check, destinations=[MODEL, END])
        system = "\n\n".join(filter(None, (instructions, check.instructions if check else None)))
        asked = Model(model, [tool.spec for tool in by_name.values()], price)
        turn = _Turn(
            name, asked, system, [*by_name], check_count(max_steps, "max_steps"), check is not None
        )
        builder.add_node(BEGIN, _begin).add_node(
            MODEL, turn, retry_policy=retry_policy, timeout=timeout
        )
        builder.add_edge(START, BEGIN).add_edge(BEGIN, MODEL)
        _add_tools(builder, by_name, _approved(approve, by_name), tool_timeout)
        graph = builder.compile(
            checkpointer, store=store, name=name, version=version, budget=budget
        )
        super().__init__(graph._program)
        self.builder, self.checkpointer, self.store = builder, checkpointer, store
        self.interrupt_before_nodes, self.interrupt_after_nodes = [], []

    def __repr__(self) -> str:
        return f"<Agent {self.name!r}>"

    def _subscriptions_in(self, parent: Attempt) -> Sequence[Subscription]:
        """Also emit messages to a reader of the graph around it, to whom it is a single node."""
        outer = parent.flow
        readers = [it for it in subscriptions_of(outer) if "messages" in it.modes]
        forwarded = [MessagesSubscription(it, outer.ns) for it in readers if not it.subgraphs]
        return [*super()._subscriptions_in(parent), *forwarded]


class _Turn(BuiltInNode):
    """The node that calls the model once, and sends each tool call in the reply to its node."""

    def __init__(
        self,
        agent: str,
        model: Model,
        system: str,
        tools: list[str],
        max_steps: int,
        has_check: bool,
    ) -> None:
        self._agent = agent
        self._model = model
        self._system = system
        self._tools = tools
        self._max_steps = max_steps
        self._end = ANSWER if has_check else END
        self._destinations = [*map(_node_of, tools), self._end]

    def _steps(self, state: Any, attempt: Attempt, is_async: bool) -> MaybeAsync[Any]:
        if (steps := state.get("agent_steps", 0)) >= self._max_steps:
            raise BudgetExceededError(
                f"{self._agent!r} has used up its max_steps={self._max_steps} with no final "
                "answer. To go on, raise it, and retry or fork the run."
            )
        reply = yield from self._model.ask(self._system, state["messages"], attempt, is_async)
        calls = chat.calls_in(reply)
        calls, excess = (
            calls[:_MOST_CALLS],
            [too_many(it, _MOST_CALLS) for it in calls[_MOST_CALLS:]],
        )
        sends = [Send(_node_of(it.name), it._asdict()) for it in calls if it.name in self._tools]
        unknown = [no_such_tool(it, self._tools) for it in calls if it.name not in self._tools]
        update = {"messages": [reply, *unknown, *excess], "agent_steps": steps + 1}
        return Command(update=update, goto=sends or (MODEL if calls else self._end))


def _begin(state: dict[str, Any]) -> dict[str, Any]:
    """Check the input and reset the counts, whose bounds are for one run of a thread's many."""
    chat.messages_in(state)
    return {"agent_steps": 0, "agent_repairs": 0}


def _add_tools(
    builder: StateGraph[Any, Any, Any, Any],
    tools: dict[str, Tool],
    approved: set[str],
    timeout: Timeout,
) -> None:
    for name, tool in tools.items():
        call = CallTool(tool, name in approved)
        for key in set(tool.state_keys) - {"messages"}:
            raise InvalidFlowError(
                f"The tool {name!r} asks for the state's {key!r}, and an agent's state has only "
                "messages. Pass it in the call's context, and read get_runtime().context."
            )
        # Whatever else a tool raises is retried only if it is `Retryable`.
        retry = retry_policy(
            3, base_delay=0.5, retry_on=(NodeTimeoutError,) * tool.is_safe_to_retry
        )
        builder.add_node(
            _node_of(name), call, retry_policy=retry, timeout=timeout, fallback=report_error
        )
        builder.add_edge(_node_of(name), MODEL)


def _node_of(tool: str) -> str:
    """Return the name of a tool's node, which must not be that of one of the agent's own."""
    return f"{tool} tool" if tool in (BEGIN, MODEL, ANSWER, START, END) else tool


def _approved(approve: Iterable[Any], tools: dict[str, Tool]) -> set[str]:
    """Return the names of the tools that need approval.

    An unknown name is an error, since a misspelt one would let its tool run unasked.
    """
    if isinstance(approve, bool) or callable(approve):
        raise InvalidFlowError(
            'approve is a list of tools or of their names, as in approve=["refund"].'
        )
    given = [approve] if isinstance(approve, str) else approve
    names = {it if isinstance(it, str) else next(iter(_tools_by_name([it]))) for it in given}
    for name in sorted(names - tools.keys()):
        fix = did_you_mean(name, tools) or f" The tools are {listing(tools) or 'none'}."
        raise InvalidFlowError(f"approve has {name!r}, which is no tool of this agent.{fix}")
    return names


def _tools_by_name(given: Iterable[Any]) -> dict[str, Tool]:
    if callable(given) or not isinstance(given, Iterable):
        raise InvalidFlowError("tools is a list, as in tools=[lookup].")
    tools: dict[str, Tool] = {}
    for each in given:
        tool, own = _as_tool(each), without_partials(each)
        tool.is_safe_to_retry = isinstance(own, Effect) and bool(
            own._is_idempotent or own._reconcile
        )
        if not _TOOL_NAME.fullmatch(tool.name):
            raise InvalidFlowError(
                f"A tool cannot be called {tool.name!r}. Give it a name of up to 64 ASCII letters, "
                "digits, - and _, with def."
            )
        if tools.setdefault(tool.name, tool) is not tool:
            raise InvalidFlowError(f"Two tools are called {tool.name!r}. Rename one.")
    return tools


def _as_tool(given: Any) -> Tool:
    if not sys.modules.keys().isdisjoint(
        {"langchain_core.tools.base", "langchain_core.runnables.config"}
    ):
        from towpath.agents.langchain_tools import LangChainTool, needs_langchain

        if needs_langchain(given):
            return LangChainTool(given)
    is_foreign = hasattr(given, "forward")  # As those of smolagents have.
    if (
        not callable(given)
        or isinstance(given, type)
        or is_foreign
        or inspect.isasyncgenfunction(given)
    ):
        raise InvalidFlowError(
            f"A tool is a function that returns, an effect or a LangChain tool, not {given!r:.60}."
        )
    return FunctionTool(given)
