"""The metadata and tags with which LangGraph labels a call and its tasks.

They appear in a task's config, in traces and beside the messages of a stream.
"""

from collections.abc import Mapping
from typing import Any

from towpath.compat.pregel import path_of, triggers_of
from towpath.runtime.context import without_call_marks
from towpath.runtime.tasks.attempt import Attempt

TAG_NOSTREAM = "nostream"
"""A model with this tag has its tokens left out of the `messages` mode."""
TAG_HIDDEN = "langsmith:hidden"
"""A run with this tag is left out of LangSmith's view of a trace."""
INTEGRATION = {"ls_integration": "langgraph"}
"""Traces and streamed messages have this, unless a library names itself. A config does not."""

_COPIED_IDS = ("checkpoint_id", "checkpoint_ns", "task_id", "run_id", "assistant_id", "graph_id")


def call_metadata(config: Mapping[str, Any], scope: str) -> dict[str, Any]:
    """Return the metadata of a call with this config. Only a nested call has a scope."""
    metadata, configurable = dict(config["metadata"]), config["configurable"]
    if "thread_id" in configurable:
        metadata["thread_id"] = configurable["thread_id"]
    for key in _COPIED_IDS:
        if configurable.get(key):
            metadata.setdefault(key, configurable[key])
    if scope:
        metadata["checkpoint_ns"] = scope.partition("|")[0]  # The outermost task's stays.
    return metadata


def task_metadata(attempt: Attempt) -> dict[str, Any]:
    """Return the metadata of the attempt's call, with where its task stands in that call."""
    flow, task = attempt.flow, attempt.task
    metadata = call_metadata(flow.options.config, "" if flow.parent is None else flow.scope) | {
        "langgraph_step": task.epoch.step,
        "langgraph_node": task.node.title,
        "langgraph_triggers": triggers_of(task),
        "langgraph_path": path_of(task),
        "langgraph_checkpoint_ns": without_call_marks(attempt.scope),
    }
    return metadata | dict(task.node.metadata)
