"""Towpath runs workflows for AI agents and data pipelines, and finishes them through crashes.

What this module, `towpath.agents`, `towpath.server`, `towpath.testing` and `towpath.langgraph`
export is public. The rest is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from towpath.core.budget import Budget
from towpath.core.commands import END, START, Command, Interrupt, Overwrite, Send
from towpath.core.errors import (
    AlreadyAnswered,
    BudgetExceededError,
    Cancelled,
    CircuitOpenError,
    ContractError,
    EmptyInputError,
    Fatal,
    GraphDrained,
    GraphInterrupt,
    GraphRecursionError,
    IncompatibleFlowError,
    IncompleteError,
    InvalidFlowError,
    InvalidInputError,
    InvalidUpdateError,
    JournalError,
    LeaseLostError,
    LimitError,
    NeedsAttentionError,
    NodeError,
    NodeTimeoutError,
    ProcessDiedError,
    QuestionExpired,
    Retryable,
    RunCancelledError,
    RunConflictError,
    RunFailedError,
    SerializationError,
    ThreadBusyError,
    TowpathError,
    TowpathWarning,
    UnknownInterruptError,
    UnknownRunError,
    UnknownScheduleError,
)
from towpath.core.failure import Failure, FailureKind
from towpath.core.limits import Limits
from towpath.core.retry import RetryPolicy, retry_policy
from towpath.core.status import RunStatus, TaskStatus
from towpath.core.timeouts import TimeoutPolicy

if TYPE_CHECKING:
    from towpath.core.book import EffectStatus
    from towpath.dag.builder import DAG
    from towpath.dag.task import Task
    from towpath.engine.engine import Engine
    from towpath.engine.metrics import enable_metrics
    from towpath.engine.pruning import Pruned
    from towpath.engine.records import (
        AttemptInfo,
        Cancellation,
        EffectInfo,
        Event,
        LogLine,
        Question,
        TaskInfo,
    )
    from towpath.engine.run import Run
    from towpath.engine.schedule_handle import ScheduleHandle
    from towpath.engine.schedules import Schedule
    from towpath.execution.asking import interrupt, sleep
    from towpath.execution.breakers import CircuitBreaker
    from towpath.execution.call import RunControl
    from towpath.execution.effects import NOT_DONE, effect
    from towpath.execution.flow import Flow
    from towpath.execution.pools import Pool
    from towpath.execution.runtime import (
        Runtime,
        get_config,
        get_runtime,
        get_store,
        get_stream_writer,
    )
    from towpath.graph.builder import StateGraph
    from towpath.graph.caching import CachePolicy
    from towpath.graph.compiled import CompiledStateGraph
    from towpath.graph.functional import entrypoint, task
    from towpath.graph.managed import IsLastStep, RemainingSteps
    from towpath.graph.messages import MessagesState, add_messages
    from towpath.graph.savers import InMemorySaver, PostgresSaver, SqliteSaver
    from towpath.graph.types import GraphOutput, StateSnapshot
    from towpath.journal.codec.form import InertRecord
    from towpath.journal.codec.registry import register_type
    from towpath.store.base import BaseStore
    from towpath.store.cache import InMemoryCache
    from towpath.store.memory import InMemoryStore

__all__ = [
    "DAG",
    "END",
    "NOT_DONE",
    "START",
    "AlreadyAnswered",
    "AttemptInfo",
    "BaseStore",
    "Budget",
    "BudgetExceededError",
    "CachePolicy",
    "Cancellation",
    "Cancelled",
    "CircuitBreaker",
    "CircuitOpenError",
    "Command",
    "CompiledStateGraph",
    "ContractError",
    "EffectInfo",
    "EffectStatus",
    "EmptyInputError",
    "Engine",
    "Event",
    "Failure",
    "FailureKind",
    "Fatal",
    "Flow",
    "GraphDrained",
    "GraphInterrupt",
    "GraphOutput",
    "GraphRecursionError",
    "InMemoryCache",
    "InMemorySaver",
    "InMemoryStore",
    "IncompatibleFlowError",
    "IncompleteError",
    "InertRecord",
    "Interrupt",
    "InvalidFlowError",
    "InvalidInputError",
    "InvalidUpdateError",
    "IsLastStep",
    "JournalError",
    "LeaseLostError",
    "LimitError",
    "Limits",
    "LogLine",
    "MessagesState",
    "NeedsAttentionError",
    "NodeError",
    "NodeTimeoutError",
    "Overwrite",
    "Pool",
    "PostgresSaver",
    "ProcessDiedError",
    "Pruned",
    "Question",
    "QuestionExpired",
    "RemainingSteps",
    "RetryPolicy",
    "Retryable",
    "Run",
    "RunCancelledError",
    "RunConflictError",
    "RunControl",
    "RunFailedError",
    "RunStatus",
    "Runtime",
    "Schedule",
    "ScheduleHandle",
    "Send",
    "SerializationError",
    "SqliteSaver",
    "StateGraph",
    "StateSnapshot",
    "Task",
    "TaskInfo",
    "TaskStatus",
    "ThreadBusyError",
    "TimeoutPolicy",
    "TowpathError",
    "TowpathWarning",
    "UnknownInterruptError",
    "UnknownRunError",
    "UnknownScheduleError",
    "add_messages",
    "effect",
    "enable_metrics",
    "entrypoint",
    "get_config",
    "get_runtime",
    "get_store",
    "get_stream_writer",
    "interrupt",
    "register_type",
    "retry_policy",
    "sleep",
    "task",
]

# These are imported on use, so that a program loads only the parts that it names.
_HOMES = {
    "core.book": "EffectStatus",
    "dag.builder": "DAG",
    "dag.task": "Task",
    "engine.engine": "Engine",
    "engine.metrics": "enable_metrics",
    "engine.pruning": "Pruned",
    "engine.records": "AttemptInfo Cancellation EffectInfo Event LogLine Question TaskInfo",
    "engine.run": "Run",
    "engine.schedule_handle": "ScheduleHandle",
    "engine.schedules": "Schedule",
    "execution.asking": "interrupt sleep",
    "execution.breakers": "CircuitBreaker",
    "execution.call": "RunControl",
    "execution.effects": "NOT_DONE effect",
    "execution.flow": "Flow",
    "execution.pools": "Pool",
    "execution.runtime": "Runtime get_config get_runtime get_store get_stream_writer",
    "graph.builder": "StateGraph",
    "graph.caching": "CachePolicy",
    "graph.compiled": "CompiledStateGraph",
    "graph.functional": "entrypoint task",
    "graph.managed": "IsLastStep RemainingSteps",
    "graph.messages": "MessagesState add_messages",
    "graph.savers": "InMemorySaver PostgresSaver SqliteSaver",
    "graph.types": "GraphOutput StateSnapshot",
    "journal.codec.form": "InertRecord",
    "journal.codec.registry": "register_type",
    "store.base": "BaseStore",
    "store.cache": "InMemoryCache",
    "store.memory": "InMemoryStore",
}

if not TYPE_CHECKING:  # Else a type checker would accept any misspelt name.

    def __getattr__(name):
        for home, names in _HOMES.items():
            if name in names.split():
                return globals().setdefault(name, getattr(import_module(f"towpath.{home}"), name))
        raise AttributeError(f"module 'towpath' has no attribute {name!r}")

    def __dir__():
        return __all__
