"""The `StateGraph` class. Its errors begin with LangGraph's words, which programs may match."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Generic, Self, TypeVar

from towpath.core.errors import InvalidFlowError
from towpath.core.limits import DEFAULT_LIMITS, Limits
from towpath.core.names import check_name, did_you_mean
from towpath.core.retry import Policies, check_policies
from towpath.core.step_plan import JoinEdge
from towpath.core.step_rule import END, START
from towpath.execution.flow import Flow
from towpath.graph.compiled import CompiledStateGraph
from towpath.graph.compiler import Action, Blueprint, NodeSpec, compile_plan
from towpath.graph.router import Router
from towpath.graph.savers import BaseCheckpointSaver
from towpath.graph.schema import read_schema

StateT = TypeVar("StateT")


class StateGraph(Generic[StateT]):
    """Nodes that read a shared state and return changes to it, run in steps along edges."""

    def __init__(self, state_schema: type[StateT]) -> None:
        self.state_schema = state_schema
        self._blueprint = Blueprint(read_schema(state_schema))

    def add_node(
        self, node: str | Action, action: Action | None = None, *, retry_policy: Policies = None
    ) -> Self:
        """Add a function of the state, or a flow. With no name it takes the function's."""
        if isinstance(node, str):
            name = str.__str__(node)
        else:
            action = node
            name = node.name if isinstance(node, Flow) else getattr(node, "__name__", "")
            name = name or type(node).__name__
        if not isinstance(action, Flow) and not callable(action):
            fix = " Call .compile() on it." if isinstance(action, StateGraph) else ""
            raise InvalidFlowError(f"Node `{name}` needs a function, not {action!r:.60}.{fix}")
        if name in self._blueprint.nodes:
            raise InvalidFlowError(f"Node `{name}` already present. Give each node its own name.")
        if name in (START, END):
            raise InvalidFlowError(f"Node `{name}` is reserved.")
        for reserved in "|:":
            if reserved in name:
                raise InvalidFlowError(
                    f"{reserved!r} is a reserved character and is not allowed in the node names."
                )
        policies = check_policies(retry_policy, f"The retry_policy of node {name!r}")
        self._blueprint.nodes[name] = NodeSpec(action, policies)
        return self

    def add_edge(self, start_key: str | Sequence[str], end_key: str) -> Self:
        """Run `end_key` after `start_key` or, given a list, once all of those have run."""
        sources = [start_key] if isinstance(start_key, str) else list(start_key)
        if END in sources:
            raise InvalidFlowError("END cannot be a start node.")
        if end_key == START:
            raise InvalidFlowError("START cannot be an end node.")
        if isinstance(start_key, str):
            self._blueprint.edges.setdefault(start_key, []).append(end_key)
            return self
        nodes = self._blueprint.nodes
        for name in sources if end_key == END else (*sources, end_key):
            if name not in nodes:
                raise InvalidFlowError(
                    f"Need to add_node `{name}` first.{did_you_mean(name, nodes)}"
                )
        if end_key != END:
            plain = tuple(sorted(set(map(str.__str__, sources))))
            self._blueprint.joins.append(JoinEdge(str.__str__(end_key), plain))
        return self

    def add_conditional_edges(
        self,
        source: str,
        path: Callable[..., Any],
        path_map: Mapping[Any, str] | Sequence[str] | None = None,
    ) -> Self:
        """After `source`, go where `path(state)` says: a name, END, a `Send`, or a list of them."""
        if not callable(path):
            raise InvalidFlowError(
                f"The router after `{source}` must be a function of the state, not {path!r:.60}. "
                "For a fixed edge, use add_edge."
            )
        self._blueprint.routers.setdefault(source, []).append(Router(source, path, path_map))
        return self

    def set_entry_point(self, key: str) -> Self:
        return self.add_edge(START, key)

    def set_conditional_entry_point(
        self,
        path: Callable[..., Any],
        path_map: Mapping[Hashable, str] | Sequence[str] | None = None,
    ) -> Self:
        return self.add_conditional_edges(START, path, path_map)

    def set_finish_point(self, key: str) -> Self:
        return self.add_edge(key, END)

    def compile(
        self,
        checkpointer: BaseCheckpointSaver | None = None,
        *,
        name: str | None = None,
        version: str | int | None = None,
        limits: Limits = DEFAULT_LIMITS,
    ) -> CompiledStateGraph[StateT]:
        if checkpointer is not None and not isinstance(checkpointer, BaseCheckpointSaver):
            raise TypeError(
                f"The checkpointer must be one of Towpath's savers, not {checkpointer!r:.80}. "
                "Import InMemorySaver or SqliteSaver from towpath, and use from_conn_string in a "
                "`with` statement."
            )
        name = check_name(name or "LangGraph", "A flow's name", limits, InvalidFlowError)
        plan = compile_plan(
            self._blueprint, name, None if version is None else str(version), limits
        )
        return CompiledStateGraph(plan, checkpointer)
