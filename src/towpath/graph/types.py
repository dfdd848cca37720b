"""The values that a state graph's user is given, and the types to annotate them with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, NotRequired, Protocol, TypedDict

from towpath.common.generics import StateT, Subscriptable
from towpath.compat.deprecation import LangGraphDeprecatedSinceV11, deprecated_if_asked
from towpath.core.state.questions import INTERRUPT, Interrupt

All = Literal["*"]


class Invocable(Protocol):
    """Anything with an `invoke` method, such as a flow or a LangChain runnable."""

    def invoke(self, input: Any, /) -> Any: ...


class PregelTask(NamedTuple):
    """A task of the step that follows a checkpoint."""

    id: str
    name: str
    path: tuple[str | int, ...]
    error: str | None = None
    interrupts: tuple[Interrupt, ...] = ()
    state: Any = None
    result: Any = None


class StateSnapshot(NamedTuple):
    """A thread as it was at one checkpoint."""

    values: Any
    next: tuple[str, ...]
    config: Any
    metadata: Any
    created_at: str | None
    parent_config: Any
    tasks: tuple[PregelTask, ...]
    interrupts: tuple[Interrupt, ...]


class StateUpdate(NamedTuple):
    """Values for `bulk_update_state` to write, as if the node `as_node` had returned them."""

    values: Any
    as_node: str | None = None
    task_id: str | None = None


@dataclass(frozen=True)
class GraphOutput(Subscriptable, Generic[StateT]):
    """The result of `invoke(version="v2")`. It can also be read like the result of "v1"."""

    value: StateT
    interrupts: tuple[Interrupt, ...] = ()

    def __getitem__(self, key: str) -> Any:
        _warn_of_reading("result[key]")
        if key == INTERRUPT:
            return self.interrupts
        if isinstance(self.value, dict):
            return self.value[key]
        if not hasattr(self.value, key):
            raise KeyError(key)
        return getattr(self.value, key)

    def __contains__(self, key: object) -> bool:
        _warn_of_reading("key in result")
        if key == INTERRUPT:
            return bool(self.interrupts)
        return key in self.value if isinstance(self.value, dict) else hasattr(self.value, str(key))


def _warn_of_reading(how: str) -> None:
    deprecated_if_asked(
        f"Accessing GraphOutput via `{how}` is deprecated. Read its `value` or its `interrupts`.",
        LangGraphDeprecatedSinceV11,
    )


@dataclass(frozen=True, kw_only=True)
class TracePolicy:
    """Changes what LangChain's callbacks are told of a node's input and output.

    Under the alias it applies only to tracers. If one of the functions raises, that is logged, and
    the value is passed on as it is.
    """

    process_inputs: Callable[[Any], Any] | None = None
    process_outputs: Callable[[Any], Any] | None = None


def omit_payload(_value: Any) -> dict[str, Any]:
    """Return an empty dict, so that a `TracePolicy` hides the value from callbacks."""
    return {}


class TaskPayload(TypedDict):
    """What the `tasks` stream mode gives when a task starts."""

    id: str
    name: str
    input: Any
    triggers: tuple[str, ...]
    metadata: NotRequired[dict[str, Any]]


class TaskResultPayload(TypedDict):
    """What the `tasks` stream mode gives when a task ends."""

    id: str
    name: str
    error: Any
    interrupts: list[dict[str, Any]]
    result: dict[str, Any]


class CheckpointPayload(TypedDict, Generic[StateT]):
    """What the `checkpoints` stream mode gives for each checkpoint."""

    config: Any
    metadata: dict[str, Any]
    values: StateT
    next: list[str]
    parent_config: Any
    tasks: list[dict[str, Any]]


class _Part(TypedDict):
    """The base of the chunks of `stream(version="v2")`. `ns` is the path of the subgraph."""

    ns: tuple[str, ...]


class ValuesStreamPart(_Part, Generic[StateT]):
    """A chunk of the `values` mode, with the state after a step."""

    type: Literal["values"]
    data: StateT
    interrupts: tuple[Interrupt, ...]


class UpdatesStreamPart(_Part):
    """A chunk of the `updates` mode, with what a node has written."""

    type: Literal["updates"]
    data: dict[str, Any]


class MessagesStreamPart(_Part):
    """A chunk of the `messages` mode, with a message or a token and its metadata."""

    type: Literal["messages"]
    data: tuple[Any, dict[str, Any]]


class CustomStreamPart(_Part):
    """A chunk of the `custom` mode, with what a node gave to its stream writer."""

    type: Literal["custom"]
    data: Any


class CheckpointStreamPart(_Part, Generic[StateT]):
    """A chunk of the `checkpoints` mode."""

    type: Literal["checkpoints"]
    data: CheckpointPayload[StateT]


class TasksStreamPart(_Part):
    """A chunk of the `tasks` mode, for the start or the end of a task."""

    type: Literal["tasks"]
    data: TaskPayload | TaskResultPayload


class DebugStreamPart(_Part, Generic[StateT]):
    """A chunk of the `debug` mode, for a checkpoint or a task."""

    type: Literal["debug"]
    data: dict[str, Any]


class ToolsPayload(TypedDict):
    """What the `tools` stream mode gives. Its `event` says which of the optional keys it has."""

    event: Literal["tool-started", "tool-output-delta", "tool-finished", "tool-error"]
    tool_call_id: str
    tool_name: NotRequired[str]
    input: NotRequired[dict[str, Any]]
    delta: NotRequired[Any]
    output: NotRequired[Any]
    message: NotRequired[str]


class ToolsStreamPart(_Part):
    """A chunk of the `tools` mode, for the start, the progress or the end of a tool's call."""

    type: Literal["tools"]
    data: ToolsPayload


StreamPart = (
    ValuesStreamPart[StateT]
    | UpdatesStreamPart
    | MessagesStreamPart
    | CustomStreamPart
    | CheckpointStreamPart[StateT]
    | TasksStreamPart
    | ToolsStreamPart
    | DebugStreamPart[StateT]
)
