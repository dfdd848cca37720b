"""What a DAG and a compiled state graph have in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from towpath.core.plan import Plan
from towpath.execution import sync_driver
from towpath.execution.attempt import Attempt, current_attempt
from towpath.execution.config import read_config
from towpath.execution.session import NestedSession, Session


class Flow(ABC):
    """Anything that Towpath can run. A flow may also be a task of another flow."""

    name: str

    def invoke(self, input: Any = None, config: Mapping[str, Any] | None = None) -> Any:
        """Run it to the end, and give its result or raise the failed task's own exception."""
        return sync_driver.run(self._session(input, config)).outcome()

    async def ainvoke(self, input: Any = None, config: Mapping[str, Any] | None = None) -> Any:
        return await arun(self._session(input, config))

    @property
    @abstractmethod
    def _plan(self) -> Plan: ...

    def _session(self, input: Any, config: Mapping[str, Any] | None) -> Session:
        return session_in(calling_attempt(), self._plan, input, config, is_called=True)


def calling_attempt() -> Attempt | None:
    """The attempt that this code runs in. Work that has outlived its task is on its own."""
    attempt = current_attempt.get()
    return None if attempt is None or attempt.is_over else attempt


def session_in(
    parent: Attempt | None,
    plan: Plan,
    input: Any,
    config: Mapping[str, Any] | None = None,
    is_called: bool = False,
) -> Session:
    """A session that is recorded if, and where, the task around it is."""
    checked = plan.check_input(input)
    merged = read_config(config, None if parent is None else parent.execution.config)
    if parent is None or parent.execution.recorder is None:
        return Session(plan, checked, merged, parent)
    return NestedSession(plan, checked, merged, parent, is_called)


def run_nested(plan: Plan, input: Any, parent: Attempt) -> Any:
    return sync_driver.run(session_in(parent, plan, input)).outcome()


async def arun_nested(plan: Plan, input: Any, parent: Attempt) -> Any:
    return await arun(session_in(parent, plan, input))


async def arun(session: Session) -> Any:
    from towpath.execution import async_driver

    return (await async_driver.run(session)).outcome()
