"""From a blueprint to a program: a plan, and the bodies of its nodes."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from towpath.core.commands import END, ROOT_KEY, START
from towpath.core.errors import InvalidFlowError
from towpath.core.limits import Limits
from towpath.core.names import check_name
from towpath.core.step_plan import StepNode, StepPlan
from towpath.execution.flow import Flow
from towpath.graph.actions import Calls, calls_of
from towpath.graph.blueprint import Blueprint, NodeSpec
from towpath.graph.bodies import NodeBody, StartBody
from towpath.graph.caching import Cached
from towpath.graph.schema import Schema
from towpath.graph.stand_ins import apply_fork_update
from towpath.graph.subgraphs import FlowCall
from towpath.graph.updates import UpdateReader, read_input
from towpath.graph.views import View


@dataclass
class Program:
    plan: StepPlan
    reader: UpdateReader
    state: Schema
    input: Schema
    output: Schema
    actions: dict[str, Any] = field(default_factory=dict)


def compile_program(
    blueprint: Blueprint, name: str, version: str | None, limits: Limits
) -> Program:
    state, input, output = (
        blueprint.schemas[source] for source in (blueprint.state, blueprint.input, blueprint.output)
    )
    empties = {
        key: it for schema in blueprint.schemas.values() for key, it in schema.empties.items()
    }
    plan = StepPlan(
        name=name,
        version=version,
        inputs=input.inputs,
        limits=limits,
        joins=tuple(join for join in dict.fromkeys(blueprint.joins) if join.target != END),
        deferred=frozenset(key for key, spec in blueprint.nodes.items() if spec.defer),
        channels=dict(blueprint.channels),
        empties=empties,
        outputs=tuple(output.channels),
        sole_key=ROOT_KEY if state.is_one_value else None,
        read_input=partial(read_input, schema=input, keeps_extras=START in blueprint.routers),
        outline=blueprint.outline(),
        targets=frozenset({*blueprint.nodes, END}),
    )
    program = Program(plan, UpdateReader(plan, state), state, input, output)
    plan.entry_has_work = START in blueprint.routers or program.reader.is_checked
    plan.apply_update = partial(apply_fork_update, program.reader)
    views = {source: View(schema, plan) for source, schema in blueprint.schemas.items()}
    for key, spec in {START: NodeSpec(None, blueprint.state), **blueprint.nodes}.items():
        check_name(key, "A node's name", limits, InvalidFlowError)
        plan.nodes[key] = _node(key, spec, blueprint, _body(key, spec, blueprint, program, views))
        if key != START:
            program.actions[key] = spec.action
    for join in plan.joins:
        node = plan.nodes[join.target]
        node.triggers = (*node.triggers, f"join:{'+'.join(join.sources)}:{join.target}")
    return program


def _body(
    name: str, spec: NodeSpec, blueprint: Blueprint, program: Program, views: dict[Any, View]
) -> NodeBody:
    plan, action, view = program.plan, spec.action, views[spec.input_schema]
    routers = [
        (it, views[it.schema or spec.input_schema]) for it in blueprint.routers.get(name, ())
    ]
    if name == START:
        has_async = any(router.calls.sync is None for router, _ in routers)
        calls = Calls(None, _as_it_is) if has_async else Calls(_as_it_is, None)
        return StartBody(plan, program.reader, view, calls, routers)
    if isinstance(action, Flow):
        nested = FlowCall(action, plan)
        calls = Calls(nested.call, nested.acall)
    else:
        calls = calls_of(action)
    policy = spec.cache_policy or blueprint.default_cache
    cached = None if policy is None else Cached(policy, action, name)
    return NodeBody(plan, program.reader, view, calls, routers, cached)


def _node(name: str, spec: NodeSpec, blueprint: Blueprint, body: NodeBody) -> StepNode:
    retry = blueprint.default_retry if spec.retry_policy is None else spec.retry_policy
    return StepNode(
        name=name,
        run=None if body.calls.sync is None else body.run,
        arun=None if body.calls.awaited is None else body.arun,
        body=body,
        retry=() if name == START else retry,
        is_flow=isinstance(spec.action, Flow),
        trace_policy=spec.trace_policy,
        metadata=dict(spec.metadata or {}),
        triggers=(START if name == START else f"branch:to:{name}",),
        edges=tuple(sorted(set(blueprint.edges.get(name, ())) - {END})),
    )


def _as_it_is(input: Any) -> Any:
    return input
