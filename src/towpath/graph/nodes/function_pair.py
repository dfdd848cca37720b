"""A runnable made of a sync and an async function, which the alias gives as `RunnableCallable`.

It needs LangChain, so is imported on use.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig, ensure_config

from towpath.compat.alias.create_agent import charge_for_replies, is_model_node, lacks_hook
from towpath.compat.config import runtime_in
from towpath.graph.nodes.callables import Calls, injected_parameters, with_injection
from towpath.runtime.drivers.maybe_async import aresolve, finished, off_the_loop
from towpath.runtime.tasks.api import previous_of, runtime_of
from towpath.runtime.tasks.attempt import current_attempt, running_attempt

Function = Callable[..., Any]


class FunctionPair(Runnable[Any, Any]):
    """Calls one of two functions, and fills in `config`, `runtime` and the like as for a node.

    Callbacks hear of the call only with `trace`. With `recurse`, a runnable that the function
    returns is invoked in turn. Other keywords are passed to the function.
    """

    def __init__(
        self,
        func: Function | None,
        afunc: Function | None = None,
        *,
        name: str | None = None,
        tags: Sequence[str] | None = None,
        trace: bool = True,
        recurse: bool = True,
        **kwargs: Any,
    ) -> None:
        if func is None and afunc is None:
            raise ValueError("At least one of func or afunc must be provided.")
        own_name = getattr(func or afunc, "__name__", None)
        self.name = name or (None if own_name == "<lambda>" else own_name)
        self.func, self.afunc, self.tags, self.kwargs = func, afunc, tags, kwargs
        self.trace, self.recurse = trace, recurse
        self._injected = injected_parameters(func or afunc)

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        if (function := self.func) is None:
            raise TypeError(
                f'No synchronous function provided to "{self.name}". Use ainvoke or astream, or '
                "give it a sync function too."
            )

        def call(input: Any, config: Any) -> Any:
            return function(input, **self._keywords(config, kwargs))

        config = ensure_config(config)
        if self.trace:
            result = self._call_with_config(call, input, self._tagged(config))
        else:
            result = call(input, config)
        return result.invoke(input, config) if self._goes_on_with(result) else result

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        if (function := self.afunc) is None:
            return self.invoke(input, config, **kwargs)

        async def call(input: Any, config: Any) -> Any:
            return await function(input, **self._keywords(config, kwargs))

        config = ensure_config(config)
        if self.trace:
            result = await self._acall_with_config(call, input, self._tagged(config))
        else:
            result = await call(input, config)
        return await result.ainvoke(input, config) if self._goes_on_with(result) else result

    def _bare_calls(self) -> Calls | None:
        """Return the two functions for a graph to call directly, unless `invoke` would do more."""
        cls = type(self)
        is_overridden = (cls.invoke, cls.ainvoke) != (FunctionPair.invoke, FunctionPair.ainvoke)
        if self.trace or is_overridden or not self.recurse:
            return None

        def filled(function: Function | None) -> Function | None:
            if function is None:
                return None
            call = with_injection(function)
            return partial(call, **self.kwargs) if self.kwargs else call

        calls = Calls(filled(self.func), filled(self.afunc))
        if not is_model_node(self.func, self.afunc):
            return calls
        lacks_sync = lacks_hook(self.func, "wrap_model_call")
        return _as_model_node(calls, lacks_sync, lacks_hook(self.afunc, "awrap_model_call"))

    def _keywords(self, config: RunnableConfig, given: dict[str, Any]) -> dict[str, Any]:
        keywords = self.kwargs | given
        if not (wanted := [it for it in self._injected if it.name not in keywords]):
            return keywords
        attempt = current_attempt.get()
        runtime = runtime_in(config)
        if runtime is None and attempt is not None:
            runtime = runtime_of(attempt)
        values = {
            "config": config,
            "runtime": runtime,
            "store": getattr(runtime, "store", None),
            "writer": getattr(runtime, "stream_writer", lambda _: None),
        }
        for parameter in wanted:
            name = parameter.name
            value = values[name] if name in values else attempt and previous_of(attempt)
            if value is not None or parameter.default is parameter.empty:
                keywords[name] = value
        return keywords

    def _tagged(self, config: RunnableConfig) -> RunnableConfig:
        return {**config, "tags": [*config["tags"], *self.tags]} if self.tags else config

    def _goes_on_with(self, result: Any) -> bool:
        return self.recurse and isinstance(result, Runnable)


def _as_model_node(calls: Calls, lacks_sync: bool, lacks_async: bool) -> Calls:
    """Return the calls of an agent's model, which count its tokens.

    Under an engine, each uses the other kind of function if only that has all its hooks.
    """
    sync: Any = calls.sync
    awaited: Any = calls.awaited

    def call(state: Any) -> Any:
        attempt = running_attempt("A node")
        if lacks_sync and not lacks_async and attempt.flow.options.is_by_engine:
            result = finished(awaited(state), attempt)
        else:
            result = sync(state)
        charge_for_replies(result, attempt)
        return result

    async def acall(state: Any) -> Any:
        attempt = running_attempt("A node")
        if lacks_async and not lacks_sync and attempt.flow.options.is_by_engine:
            result = await aresolve(off_the_loop(partial(sync, state), True))
        else:
            result = await awaited(state)
        charge_for_replies(result, attempt)
        return result

    return Calls(call, acall)
