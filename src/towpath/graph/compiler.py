"""From what a `StateGraph` was told to a plan."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from towpath.core.errors import InvalidFlowError
from towpath.core.limits import Limits
from towpath.core.names import check_name, did_you_mean
from towpath.core.retry import RetryPolicy
from towpath.core.step_plan import JoinEdge, StepNode, StepPlan
from towpath.core.step_rule import END, START
from towpath.execution.callables import is_async
from towpath.execution.flow import Flow
from towpath.graph.actions import with_injection
from towpath.graph.bodies import FlowCall, NodeBody
from towpath.graph.router import Router
from towpath.graph.schema import Schema

Action = Callable[..., Any] | Flow


class NodeSpec(NamedTuple):
    action: Action
    retry: tuple[RetryPolicy, ...]


@dataclass
class Blueprint:
    schema: Schema
    nodes: dict[str, NodeSpec] = field(default_factory=dict)
    edges: dict[str, list[str]] = field(default_factory=dict)
    routers: dict[str, list[Router]] = field(default_factory=dict)
    joins: list[JoinEdge] = field(default_factory=list)


def compile_plan(blueprint: Blueprint, name: str, version: str | None, limits: Limits) -> StepPlan:
    _check_edges(blueprint)
    plan = StepPlan(
        name=name,
        version=version,
        inputs=blueprint.schema.keys,
        limits=limits,
        joins=tuple(dict.fromkeys(blueprint.joins)),
        reducers=blueprint.schema.reducers,
        empties=blueprint.schema.empties,
    )
    plan.nodes[START] = _start_node(blueprint, plan)
    for key, spec in blueprint.nodes.items():
        check_name(key, "A node's name", limits, InvalidFlowError)
        node = plan.nodes[key] = _bare_node(key, blueprint)
        node.retry = spec.retry
        routers = tuple(blueprint.routers.get(key, ()))
        if isinstance(spec.action, Flow):
            nested = FlowCall(spec.action._plan, plan)
            body = NodeBody(plan, routers, nested.call, nested.acall)
            node.run, node.arun = body.run, body.arun
        else:
            call = with_injection(spec.action)
            _give_body(node, NodeBody(plan, routers, call, call), is_async(spec.action))
    return plan


def _start_node(blueprint: Blueprint, plan: StepPlan) -> StepNode:
    """START writes the input. It is a real task only if it has routers, which are user code."""

    async def write_input(input: Any) -> Any:
        return input

    node, routers = _bare_node(START, blueprint), tuple(blueprint.routers.get(START, ()))
    if routers:
        body = NodeBody(plan, routers, lambda input: input, write_input)
        _give_body(node, body, any(router.is_async for router in routers))
    return node


def _give_body(node: StepNode, body: NodeBody, is_async: bool) -> None:
    if is_async:
        node.arun = body.arun
    else:
        node.run = body.run


def _bare_node(name: str, blueprint: Blueprint) -> StepNode:
    edges = {str.__str__(edge) for edge in blueprint.edges.get(name, ())} - {END}
    maps = [router.targets for router in blueprint.routers.get(name, ())]
    routes = {str.__str__(target): None for targets in maps for target in (targets or {}).values()}
    return StepNode(
        name=name, edges=tuple(sorted(edges)), routes=None if None in maps else (*routes,)
    )


def _check_edges(blueprint: Blueprint) -> None:
    nodes = blueprint.nodes
    sources = blueprint.edges | blueprint.routers
    for source in sources:
        if source != START and source not in nodes:
            raise InvalidFlowError(
                f"Found edge starting at unknown node {source!r}.{did_you_mean(source, nodes)}"
            )
    if START not in sources:
        raise InvalidFlowError(
            "Graph must have an entrypoint: add at least one edge from START to another node."
        )
    for router in (router for routers in blueprint.routers.values() for router in routers):
        for target in (router.targets or {}).values():
            if target != END and target not in nodes:
                raise InvalidFlowError(
                    f"At {router.source!r} node, {router.name!r} branch found unknown target "
                    f"{target!r}.{did_you_mean(target, nodes)}"
                )
    for target in (target for targets in blueprint.edges.values() for target in targets):
        if target != END and target not in nodes:
            raise InvalidFlowError(
                f"Found edge ending at unknown node `{target}`.{did_you_mean(target, nodes)}"
            )
