"""What a DAG and a compiled state graph have in common."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from towpath.core.plan import Plan
from towpath.core.superstep.plan import SuperstepPlan
from towpath.runtime.drivers import sync_driver
from towpath.runtime.opening.nested import session_inside
from towpath.runtime.opening.session import Session
from towpath.runtime.options import RunOptions
from towpath.runtime.result import output_of
from towpath.runtime.streaming.emitter import StreamEmitter
from towpath.runtime.streaming.subscription import StreamModes, Subscription
from towpath.runtime.task_config import TaskConfig, is_in_tracing_block
from towpath.runtime.tasks.attempt import Attempt, current_attempt

if TYPE_CHECKING:
    from towpath.drawing.graph import Graph

AnyConfig = Mapping[str, Any] | None


class Flow(ABC):
    """Anything that Towpath can run. A flow may also be a task of another flow."""

    name: str

    def invoke(self, input: Any = None, config: AnyConfig = None) -> Any:
        """Run it to the end, and give its result or raise the failed task's own exception."""
        return output_of(sync_driver.run(self._called(input, self._options(config))))

    async def ainvoke(self, input: Any = None, config: AnyConfig = None) -> Any:
        return await arun(self._called(input, self._options(config)))

    def stream(
        self,
        input: Any = None,
        config: AnyConfig = None,
        *,
        stream_mode: StreamModes = "updates",
        subgraphs: bool = False,
        version: str = "v1",
    ) -> Iterator[Any]:
        """Run it as far as it is read. Closing the stream stops the run."""
        options = self._options(config)
        options.listen(Subscription(stream_mode, (), subgraphs, version))
        yield from sync_driver.stream(self._called(input, options))

    def astream(
        self,
        input: Any = None,
        config: AnyConfig = None,
        *,
        stream_mode: StreamModes = "updates",
        subgraphs: bool = False,
        version: str = "v1",
    ) -> AsyncIterator[Any]:
        from towpath.runtime.drivers import async_driver

        def session() -> Session:
            options = self._options(config)
            options.listen(Subscription(stream_mode, (), subgraphs, version))
            return self._called(input, options)

        return async_driver.stream(session)

    def get_graph(self, config: AnyConfig = None, *, xray: bool | int = False) -> Graph:
        """Its picture. `xray` opens the flows nested in it: all, or so many levels."""
        from towpath.drawing.outlines import graph_of

        return graph_of(self._outline(1_000 if xray is True else int(xray)))

    async def aget_graph(self, config: AnyConfig = None, *, xray: bool | int = False) -> Graph:
        return self.get_graph(config, xray=xray)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        """How a notebook shows it."""
        return self.get_graph()._repr_mimebundle_() | {"text/plain": repr(self)}

    @property
    @abstractmethod
    def _plan(self) -> Plan: ...

    @abstractmethod
    def _nested_flows(self) -> dict[str, Flow]:
        """By the names of the tasks that they are, or are called in."""

    def _outline(self, depth: int) -> dict[str, Any]:
        nested = self._nested_flows().items() if depth > 0 else ()
        inner = {name: flow._outline(depth - 1) for name, flow in nested}
        return self._plan.shape() | {"nested": inner}

    def _options(self, config: AnyConfig) -> RunOptions:
        return self._options_in(calling_attempt(config), config)

    def _options_in(self, parent: Attempt | None, config: AnyConfig) -> RunOptions:
        return RunOptions.within(parent, StreamEmitter, config)

    def _called(self, input: Any, options: RunOptions, is_by_code: bool = True) -> Session:
        return traced(self._session(input, options, is_by_code), self.name, input)

    def _session(self, input: Any, options: RunOptions, is_by_code: bool) -> Session:
        plan = self._plan
        tells_by_input = is_by_code and not isinstance(plan, SuperstepPlan)
        return session_inside(
            plan, plan.check_input(input), options, None if tells_by_input else ""
        )


def plan_of(flow: Flow) -> Plan:
    """Return the flow's compiled plan, which is not part of its public interface.

    The journal knows a flow by its plan's name, since a graph's `name` may be set to anything.
    """
    return flow._plan


def outline_of_flow(flow: Flow) -> dict[str, Any]:
    """Return the flow's shape, with those of all the flows nested in it, for drawing."""
    return flow._outline(sys.maxsize)


def calling_attempt(config: AnyConfig = None) -> Attempt | None:
    """The attempt that this code runs in. Work that has outlived its task is on its own."""
    attempt = current_attempt.get()
    if attempt is None and type(config) is TaskConfig:
        attempt = config.attempt
    return None if attempt is None or attempt.is_over else attempt


def traced(session: Session, name: str, input: Any) -> Session:
    if "callbacks" in session.options.config or is_in_tracing_block():
        from towpath.runtime.tracing import Trace

        session.options.trace = Trace(session.options, name, input)
    return session


def run_nested(flow: Flow, input: Any, parent: Attempt) -> Any:
    return output_of(sync_driver.run(flow._called(input, flow._options_in(parent, None), False)))


async def arun_nested(flow: Flow, input: Any, parent: Attempt) -> Any:
    return await arun(flow._called(input, flow._options_in(parent, None), False))


async def arun(session: Session) -> Any:
    from towpath.runtime.drivers import async_driver

    return output_of(await async_driver.run(session))
