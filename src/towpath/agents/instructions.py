"""An agent's system message, which is fixed, or made anew for each call of the model."""

from inspect import Parameter
from typing import Any

from towpath.agents import chat
from towpath.agents.chat import Message
from towpath.common.callables import is_async as is_async_function
from towpath.common.callables import parameters
from towpath.common.imports import if_imported
from towpath.core.errors import InvalidFlowError
from towpath.graph.nodes.callables import with_injection
from towpath.runtime.drivers.maybe_async import MaybeAsync, off_the_loop
from towpath.runtime.tasks.api import runtime_of
from towpath.runtime.tasks.attempt import Attempt

_AS_IN_A_NODE = ("config", "runtime", "store", "writer")


class Instructions:
    """An agent's `instructions`. `ending` is text of the agent's own, which follows them."""

    def __init__(self, given: Any, ending: str | None) -> None:
        self._ending = ending
        self.is_function = callable(given)
        if not self.is_function:
            self._fixed = system_message(given, ending)
            return
        named = parameters(given) or []
        own = [it for it in named[1:] if it.name not in _AS_IN_A_NODE and _is_needed(it)]
        is_misplaced = (
            bool(own) and own[0] is not named[1] and own[0].kind is own[0].POSITIONAL_ONLY
        )
        if not named or own[1:] or is_misplaced:
            raise InvalidFlowError(
                f"instructions is called as fn(state) or fn(state, context), and {given!r:.60} "
                "takes other arguments."
            )
        self._context = own[0] if own else None
        self._function = with_injection(given)
        self._is_async = is_async_function(given)

    def message_for(
        self, messages: list[Message], attempt: Attempt, is_async: bool
    ) -> MaybeAsync[Message | None]:
        """Return the system message for this conversation, or None if there is none."""
        if not self.is_function:
            return self._fixed
        args: list[Any] = [{"messages": [*messages]}]
        kwargs = {}
        if (wanted := self._context) is not None and wanted.kind is wanted.POSITIONAL_ONLY:
            args.append(runtime_of(attempt).context)
        elif wanted is not None:
            kwargs[wanted.name] = runtime_of(attempt).context
        made = yield from off_the_loop(
            lambda: self._function(*args, **kwargs), is_async and not self._is_async
        )
        return system_message(made, self._ending)


def system_message(given: Any, ending: str | None = None) -> Message | None:
    """Return text or a `SystemMessage` as a message, with more text after it if there is any."""
    if isinstance(given, str | None):
        text = "\n\n".join(filter(None, (given, ending)))
        return chat.messages_in([("system", text)])[0] if text else None
    if not isinstance(given, if_imported("langchain_core.messages.system", "SystemMessage") or ()):
        raise InvalidFlowError(
            "instructions must be text, a SystemMessage, or a function that returns one of those, "
            f"not {given!r:.60}."
        )
    if not ending:
        return given
    if isinstance(content := given.content, str):
        return chat.with_fields(given, content=f"{content}\n\n{ending}")
    return chat.with_fields(given, content=[*content, {"type": "text", "text": ending}])


def _is_needed(parameter: Parameter) -> bool:
    """Return whether a parameter asks for the context, by its name or by having no default."""
    is_starred = parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    return not is_starred and (parameter.name == "context" or parameter.default is Parameter.empty)
