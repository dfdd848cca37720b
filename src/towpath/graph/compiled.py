"""A state graph that is ready to run."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, Generic, Literal, TypeVar

from towpath.core.errors import EmptyInputError, InvalidInputError
from towpath.core.names import check_name
from towpath.core.step_plan import StepPlan
from towpath.execution.config import Config, read_config
from towpath.execution.flow import Flow, calling_attempt
from towpath.execution.session import Session
from towpath.execution.thread_session import ThreadSession
from towpath.graph.savers import BaseCheckpointSaver
from towpath.graph.snapshots import latest_snapshot, snapshot_at, snapshots
from towpath.graph.types import StateSnapshot
from towpath.journal.base import END_OF_THREAD
from towpath.journal.reader import ThreadReader
from towpath.journal.steps import checkpoint_seq

StateT = TypeVar("StateT")
Durability = Literal["sync"]


class CompiledStateGraph(Flow, Generic[StateT]):
    """What `StateGraph.compile` gives. With a checkpointer, each call names its thread."""

    def __init__(self, plan: StepPlan, checkpointer: BaseCheckpointSaver | None) -> None:
        self.name = plan.name
        self.checkpointer = checkpointer
        self._compiled = plan

    def invoke(
        self,
        input: Any = None,
        config: Mapping[str, Any] | None = None,
        *,
        durability: Durability | None = None,
    ) -> Any:
        """Run to the end, and give the state. With None for input, carry on the thread's run."""
        _check_durability(durability)
        return super().invoke(input, config)

    async def ainvoke(
        self,
        input: Any = None,
        config: Mapping[str, Any] | None = None,
        *,
        durability: Durability | None = None,
    ) -> Any:
        _check_durability(durability)
        return await super().ainvoke(input, config)

    def get_state(self, config: Mapping[str, Any]) -> StateSnapshot:
        """The thread as it stands, or as it stood at the config's `checkpoint_id`."""
        checked = read_config(config)
        reader, id = self._reader(checked), checked["configurable"].get("checkpoint_id")
        found = snapshot_at(self._plan, reader, id) if id else latest_snapshot(self._plan, reader)
        return found or StateSnapshot({}, (), dict(config), None, None, None, (), ())

    def get_state_history(
        self,
        config: Mapping[str, Any],
        *,
        filter: dict[str, Any] | None = None,
        before: Mapping[str, Any] | None = None,
        limit: int | None = None,
    ) -> Iterator[StateSnapshot]:
        """The thread's checkpoints, newest first, each read only when it is asked for."""
        checked = read_config(config)
        reader = self._reader(checked)
        if id := checked["configurable"].get("checkpoint_id"):
            found = snapshot_at(self._plan, reader, id)
            return iter([found] if found else [])
        end: int | None = END_OF_THREAD
        if id := read_config(before)["configurable"].get("checkpoint_id"):
            end = checkpoint_seq(reader.thread, id)
        if end is None:
            raise InvalidInputError(
                f"`before` names {id!r}, which is no checkpoint of this thread."
            )
        return islice(snapshots(self._plan, reader, end, filter or {}), limit)

    def __repr__(self) -> str:
        return f"<CompiledStateGraph {self.name!r} of {len(self._plan.nodes) - 1:,} nodes>"

    @property
    def _plan(self) -> StepPlan:
        return self._compiled

    def _session(self, input: Any, config: Mapping[str, Any] | None) -> Session:
        if self.checkpointer is None or self._is_part_of_caller(config):
            if input is None:
                raise EmptyInputError(
                    "Received no input for __start__. Pass a dict. None carries on an earlier "
                    "run, which takes a checkpointer."
                )
            return super()._session(input, config)
        checked = read_config(config)
        thread = self._thread(checked)
        if (id := checked["configurable"].get("checkpoint_id")) is not None:
            self._check_is_latest(thread, id)
        values = None if input is None else self._plan.check_input(input)
        return ThreadSession(self._plan, values, checked, self.checkpointer._keeper, thread)

    def _is_part_of_caller(self, config: Mapping[str, Any] | None) -> bool:
        """Called in a task, it is part of that run, unless it is given a thread of its own."""
        caller = calling_attempt()
        if caller is None:
            return False
        outer = caller.execution.config["configurable"].get("thread_id")
        own = read_config(config)["configurable"].get("thread_id")
        return own is None or (own == outer and caller.execution.recorder is not None)

    def _check_is_latest(self, thread: str, id: object) -> None:
        latest = self.get_state({"configurable": {"thread_id": thread}})
        if latest.config["configurable"].get("checkpoint_id") != id:
            raise InvalidInputError(
                f"A run goes on from its thread's latest checkpoint, and {id!r} is not that one. "
                "Leave checkpoint_id out of the config."
            )

    def _reader(self, config: Config) -> ThreadReader:
        if self.checkpointer is None:
            raise InvalidInputError("No checkpointer set. Use compile(checkpointer=...).")
        return ThreadReader(self.checkpointer._keeper.journal, self._thread(config))

    def _thread(self, config: Config) -> str:
        thread = config["configurable"].get("thread_id")
        if thread is None:
            raise InvalidInputError(
                "Checkpointer requires one or more of the following 'configurable' keys: "
                'thread_id. Pass a config such as {"configurable": {"thread_id": "1"}}.'
            )
        return check_name(str(thread), "A thread's id", self._plan.limits, InvalidInputError)


def _check_durability(durability: object) -> None:
    if durability not in (None, "sync"):
        raise InvalidInputError(
            f'durability={durability!r} is not supported. Leave it out, or use "sync": every '
            "step is on disk before the next one starts."
        )
