"""One checkpoint as LangGraph has saved it, and the ids that LangGraph derives from it.

A saver keeps a task's writes under the task's id, and does not say which task that is. The id is a
hash of the task's name and place, so a task is recognised by working its id out again.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from functools import cache, cached_property
from importlib import import_module
from typing import Any

from towpath.common.hashing import uuid_shaped
from towpath.compat.pregel import PULL, PUSH
from towpath.core.errors import TowpathError
from towpath.core.state.questions import INTERRUPT
from towpath.core.task import join_scope
from towpath.importing.values import Interner

ERROR, ANSWERS, RETURN, SENDS = "__error__", "__resume__", "__return__", "__pregel_tasks"
HANDED_TO_HANDLER = "__error_source_node__"
EDGE, JOIN = "branch:to:", "join:"
"""The prefixes of the channels that lead to a node."""

CALLER = "00000000-0000-0000-0000-000000000000"
"""The task id of the writes of a `Command` that was a call's input."""

_DELTA_COUNTERS = "counters_since_delta_snapshot"
_NOT_THE_USERS = ("source", "step", "parents", _DELTA_COUNTERS)

Write = tuple[str, Any]


class NotImportable(TowpathError):
    """A thread cannot be carried on as LangGraph would have. The message says why."""


@dataclass(eq=False)
class Saved:
    """A checkpoint of a graph or of a subgraph, with the writes of the step that follows it."""

    config: Any
    parent_id: str | None
    at: float
    metadata: dict[str, Any]
    values: dict[str, Any]
    versions: dict[str, Any]
    seen: dict[str, dict[str, Any]]  # Each node has run for these versions of its triggers.
    pending: list[tuple[str, str, Any]]

    @classmethod
    def of(cls, saved: Any, interner: Interner) -> "Saved":
        """Take what is needed from one of LangGraph's `CheckpointTuple`s."""
        checkpoint, parent = saved.checkpoint, saved.parent_config
        return cls(
            saved.config,
            parent and parent["configurable"].get("checkpoint_id"),
            datetime.fromisoformat(checkpoint["ts"]).timestamp(),
            dict(saved.metadata or {}),
            interner.intern(dict(checkpoint["channel_values"])),
            checkpoint["channel_versions"],
            checkpoint["versions_seen"],
            [(id, key, interner.intern(it)) for id, key, it in saved.pending_writes or ()],
        )

    @property
    def id(self) -> str:
        return str(self.config["configurable"]["checkpoint_id"])

    @property
    def ns(self) -> str:
        return str(self.config["configurable"].get("checkpoint_ns") or "")

    @property
    def step(self) -> int:
        return int(self.metadata.get("step", -1))

    @property
    def source(self) -> str:
        return str(self.metadata.get("source", "loop"))

    @property
    def users_metadata(self) -> dict[str, Any]:
        return {key: it for key, it in self.metadata.items() if key not in _NOT_THE_USERS}

    @property
    def delta_keys(self) -> list[str]:
        """The keys that it holds only as the writes of earlier steps."""
        counted = self.metadata.get(_DELTA_COUNTERS, ())
        return [key for key in counted if key in self.versions and key not in self.values]

    @cached_property
    def writes(self) -> dict[str, list[Write]]:
        """The writes of each task, by its id."""
        by_task: dict[str, list[Write]] = {}
        for id, key, value in self.pending:
            by_task.setdefault(id, []).append((key, value))
        return by_task

    def summary(self) -> str:
        """Return a text that changes whenever LangGraph takes this checkpoint's step further."""
        marks = ((id, key, _progress(key, value)) for id, key, value in self.pending)
        return repr((self.ns, self.id, sorted(marks)))

    # The ids of its tasks.

    def node_id(self, name: str, triggers: Iterable[str]) -> str:
        return self._task_id(self.ns, name, PULL, *sorted(triggers))

    def send_id(self, name: str, item: int) -> str:
        return self._task_id(self.ns, name, PUSH, str(item))

    def handler_id(self, name: str, ns: str, failed_task: str) -> str:
        return self._task_id(ns, name, PUSH, "node_error_handler", failed_task)

    def call_id(self, name: str, caller_ns: str, caller_path: str, position: int) -> str:
        return self._task_id(caller_ns, name, PUSH, caller_path, str(position))

    @cached_property
    def _id_bytes(self) -> bytes:
        return bytes.fromhex(self.id.replace("-", ""))

    def _task_id(self, ns: str, name: str, *place: str) -> str:
        text = "".join([join_scope(ns, name), str(self.step + 1), name, *place])
        return uuid_shaped(_hash()(self._id_bytes + text.encode()))


def path_text(*parts: str | int) -> str:
    """Return a task's path as it goes into the ids of the task's calls."""
    return "~" + ", ".join(it if isinstance(it, str) else f"{it:010d}" for it in parts)


def interrupt_id(task_ns: str, position: int) -> str:
    """Return LangGraph's id for the question that a task asks once it has so many answers."""
    return str(_hash()((f"{task_ns}|{position}" if position else task_ns).encode()))


def as_list(value: Any) -> list[Any]:
    """Return the items of a write that holds either several or a single one."""
    return list(value) if isinstance(value, list | tuple) else [value]


def _progress(key: str, value: Any) -> str:
    """Describe one of the writes that a later attempt of the same task replaces."""
    if key == INTERRUPT:
        return " ".join(str(getattr(it, "id", "")) for it in as_list(value))
    if key == ANSWERS:
        return str(len(as_list(value)))
    return str(value) if key == ERROR else ""


@cache
def _hash() -> Any:
    return import_module("xxhash").xxh3_128_hexdigest  # LangGraph requires this package.
