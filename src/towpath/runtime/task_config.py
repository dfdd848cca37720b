"""The config that a task sees, and how it reaches the LangChain code that the task calls."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from contextvars import Context, ContextVar, copy_context
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from towpath.common.imports import if_imported
from towpath.runtime.config import Config
from towpath.runtime.tasks.attempt import current_attempt

if TYPE_CHECKING:
    from towpath.runtime.options import RunOptions
    from towpath.runtime.tasks.attempt import Attempt

TAG_NOSTREAM = "nostream"
TAG_HIDDEN = "langsmith:hidden"

_CALLBACKS = "langchain_core.callbacks.manager"
_CONFIGS = "langchain_core.runnables.config"
_TRACERS = "langchain_core.tracers.context"


class TaskConfig(dict[str, Any]):
    """Handed to a flow, it says which task calls, even on a thread that the task has started."""

    attempt: Attempt


def task_config(attempt: Attempt) -> TaskConfig:
    config = TaskConfig(attempt.config_to_pass())
    config.attempt = attempt
    config["metadata"] = task_metadata(attempt)
    config["configurable"] = config["configurable"] | {
        "checkpoint_map": attempt.flow.checkpoint_map(),
        "checkpoint_id": None,
        "checkpoint_ns": attempt.scope,
    }
    config.setdefault("tags", [])
    if "callbacks" not in config:
        config["callbacks"] = _silent_callbacks(attempt)
    if wants_tokens(attempt) and ("langchain_core" in sys.modules or find_spec("langchain_core")):
        from towpath.runtime.streaming.tokens import TokenHandler

        _add_handler(config, TokenHandler(attempt))
    if attempt.is_watched and _CALLBACKS in sys.modules:
        from towpath.runtime.streaming.tokens import LifeSigns

        _add_handler(config, LifeSigns(attempt))
    return config


def wants_tokens(attempt: Attempt) -> bool:
    options = attempt.flow.options
    return options.persists_stream or any(
        "messages" in subscription.modes for subscription in options.subscriptions
    )


def call_metadata(options: RunOptions) -> dict[str, Any]:
    metadata, configurable = dict(options.config["metadata"]), options.config["configurable"]
    if "thread_id" in configurable:
        metadata["thread_id"] = configurable["thread_id"]
    if options.parent is not None:
        metadata["checkpoint_ns"] = options.scope
    return metadata


def task_metadata(attempt: Attempt) -> dict[str, Any]:
    flow, task = attempt.flow, attempt.task
    metadata = call_metadata(flow.options) | {
        "langgraph_step": flow.step,
        "langgraph_node": task.node.title,
        "langgraph_triggers": task.triggers,
        "langgraph_path": task.pregel_path,
        "langgraph_checkpoint_ns": attempt.scope,
    }
    return metadata | dict(task.node.metadata)


class _Ambient(Mapping[str, Any]):
    """The present task's config. It is made when LangChain asks, so a step pays nothing for it."""

    def __getitem__(self, key: str) -> Any:
        return self._config()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._config())

    def __len__(self) -> int:
        return len(self._config())

    def _config(self) -> Config:
        attempt = current_attempt.get()
        return {} if attempt is None else attempt.config


_AMBIENT = _Ambient()


def context_for_tasks() -> Context:
    context = copy_context()
    if (variable := _langchain_variable()) is not None:
        context.run(variable.set, _AMBIENT)
    return context


def ambient_config() -> Config | None:
    """The config of the LangChain runnable that this code runs in, if that is not a task."""
    variable = _langchain_variable()
    config = None if variable is None else variable.get()
    return None if config is _AMBIENT else config


def is_in_tracing_block() -> bool:
    """Inside LangChain's `collect_runs()` or `tracing_v2_enabled()`."""
    collector = if_imported(_TRACERS, "run_collector_var")
    if collector is None:
        return False
    tracer = if_imported(_TRACERS, "tracing_v2_callback_var")
    return bool(collector.get() or (tracer and tracer.get()))


def without_token_handlers(config: Config) -> None:
    """Each attempt has its own. If there was no other handler, there is nothing to trace."""
    own_handler = if_imported("towpath.runtime.streaming.tokens", "OwnHandler") or ()
    callbacks = config["callbacks"]
    handlers = callbacks if isinstance(callbacks, list) else callbacks.handlers
    ours = [it for it in handlers if isinstance(it, own_handler)]
    if len(ours) == len(handlers):
        del config["callbacks"]
    elif isinstance(callbacks, list):
        config["callbacks"] = [handler for handler in handlers if handler not in ours]
    elif ours:
        config["callbacks"] = callbacks.copy()
        for handler in ours:
            config["callbacks"].remove_handler(handler)


def _silent_callbacks(attempt: Attempt) -> Any:
    """LangChain refuses a custom event that has no run around it, even if nobody listens."""
    if (manager := if_imported(_CALLBACKS, "CallbackManager")) is None:
        return None
    from uuid import UUID

    return manager([], parent_run_id=UUID(attempt.id))


def _add_handler(config: Config, handler: Any) -> None:
    if config["callbacks"] is None:
        config["callbacks"] = [handler]
    elif isinstance(config["callbacks"], list):
        config["callbacks"] = [*config["callbacks"], handler]
    else:
        config["callbacks"] = config["callbacks"].copy()
        config["callbacks"].add_handler(handler, inherit=True)


def _langchain_variable() -> ContextVar[Any] | None:
    if _CONFIGS not in sys.modules and if_imported(_CALLBACKS, "CallbackManager"):
        import_module(_CONFIGS)
    variable: ContextVar[Any] | None = if_imported(_CONFIGS, "var_child_runnable_config")
    return variable
