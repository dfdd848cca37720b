"""The metadata and tags with which LangGraph labels a call and its tasks.

They appear in a task's config, in traces and beside the messages of a stream.
"""

from collections.abc import Mapping
from typing import Any

from towpath.compat.pregel import pregel_path, triggers_of
from towpath.runtime.tasks.attempt import Attempt

TAG_NOSTREAM = "nostream"
"""A model with this tag has its tokens left out of the `messages` mode."""
TAG_HIDDEN = "langsmith:hidden"
"""A run with this tag is left out of LangSmith's view of a trace."""


def call_metadata(config: Mapping[str, Any], scope: str) -> dict[str, Any]:
    """Return the metadata of a call with this config. Only a nested call has a scope."""
    metadata, configurable = dict(config["metadata"]), config["configurable"]
    if "thread_id" in configurable:
        metadata["thread_id"] = configurable["thread_id"]
    if scope:
        metadata["checkpoint_ns"] = scope
    return metadata


def task_metadata(attempt: Attempt) -> dict[str, Any]:
    """Return the metadata of the attempt's call, with where its task stands in that call."""
    flow, task = attempt.flow, attempt.task
    metadata = call_metadata(flow.options.config, "" if flow.parent is None else flow.scope) | {
        "langgraph_step": task.epoch.step,
        "langgraph_node": task.node.title,
        "langgraph_triggers": triggers_of(task),
        "langgraph_path": pregel_path(task.node.name, task.item),
        "langgraph_checkpoint_ns": attempt.scope,
    }
    return metadata | dict(task.node.metadata)
