"""Towpath runs workflows for AI agents and data pipelines, and finishes them through crashes.

What this module and `towpath.langgraph` export is public. Every other module is private.
"""

from towpath.core.errors import (
    EmptyInputError,
    Fatal,
    GraphRecursionError,
    IncompatibleFlowError,
    InvalidFlowError,
    InvalidInputError,
    InvalidUpdateError,
    JournalError,
    LeaseLostError,
    LimitError,
    Retryable,
    RunConflictError,
    RunFailedError,
    SerializationError,
    ThreadBusyError,
    TowpathError,
    TowpathWarning,
    UnknownRunError,
)
from towpath.core.failure import Failure, FailureKind
from towpath.core.limits import Limits
from towpath.core.retry import RetryPolicy, retry_policy
from towpath.core.status import RunStatus, TaskStatus
from towpath.core.step_rule import END, START
from towpath.dag.builder import DAG
from towpath.dag.task import Task
from towpath.engine.engine import Engine
from towpath.engine.records import AttemptInfo, Event, TaskInfo
from towpath.engine.run import Run
from towpath.execution.flow import Flow
from towpath.execution.runtime import Runtime, get_runtime
from towpath.graph.builder import StateGraph
from towpath.graph.compiled import CompiledStateGraph
from towpath.graph.savers import InMemorySaver, SqliteSaver
from towpath.graph.types import Send, StateSnapshot
from towpath.journal.codec.form import InertRecord
from towpath.journal.codec.registry import register_type

__all__ = [
    "DAG",
    "END",
    "START",
    "AttemptInfo",
    "CompiledStateGraph",
    "EmptyInputError",
    "Engine",
    "Event",
    "Failure",
    "FailureKind",
    "Fatal",
    "Flow",
    "GraphRecursionError",
    "InMemorySaver",
    "IncompatibleFlowError",
    "InertRecord",
    "InvalidFlowError",
    "InvalidInputError",
    "InvalidUpdateError",
    "JournalError",
    "LeaseLostError",
    "LimitError",
    "Limits",
    "RetryPolicy",
    "Retryable",
    "Run",
    "RunConflictError",
    "RunFailedError",
    "RunStatus",
    "Runtime",
    "Send",
    "SerializationError",
    "SqliteSaver",
    "StateGraph",
    "StateSnapshot",
    "Task",
    "TaskInfo",
    "TaskStatus",
    "ThreadBusyError",
    "TowpathError",
    "TowpathWarning",
    "UnknownRunError",
    "get_runtime",
    "register_type",
    "retry_policy",
]
