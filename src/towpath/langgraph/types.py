"""As `langgraph.types`."""

from typing import TYPE_CHECKING

from towpath.core.commands import Command, Interrupt, Overwrite, Send
from towpath.core.retry import RetryPolicy
from towpath.core.timeouts import TimeoutPolicy
from towpath.execution.asking import interrupt
from towpath.execution.call import Durability
from towpath.execution.runtime import StreamWriter
from towpath.execution.tap import StreamMode
from towpath.graph.caching import CachePolicy
from towpath.graph.savers import Checkpointer
from towpath.graph.types import (
    All,
    CheckpointPayload,
    CheckpointStreamPart,
    CustomStreamPart,
    DebugStreamPart,
    GraphOutput,
    MessagesStreamPart,
    PregelTask,
    StateSnapshot,
    StateUpdate,
    StreamPart,
    TaskPayload,
    TaskResultPayload,
    TasksStreamPart,
    TracePolicy,
    UpdatesStreamPart,
    ValuesStreamPart,
    omit_payload,
)
from towpath.langgraph._absent import fallback_for

__all__ = [
    "All",
    "CachePolicy",
    "CheckpointPayload",
    "CheckpointStreamPart",
    "Checkpointer",
    "Command",
    "CustomStreamPart",
    "DebugStreamPart",
    "Durability",
    "GraphOutput",
    "Interrupt",
    "MessagesStreamPart",
    "Overwrite",
    "PregelTask",
    "RetryPolicy",
    "Send",
    "StateSnapshot",
    "StateUpdate",
    "StreamMode",
    "StreamPart",
    "StreamWriter",
    "TaskPayload",
    "TaskResultPayload",
    "TasksStreamPart",
    "TimeoutPolicy",
    "TracePolicy",
    "UpdatesStreamPart",
    "ValuesStreamPart",
    "interrupt",
    "omit_payload",
]

if not TYPE_CHECKING:
    __getattr__ = fallback_for(__name__)
