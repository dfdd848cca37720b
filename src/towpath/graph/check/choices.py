"""Every choice that a graph can make, from what it declares and what its source code says."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from towpath.core.superstep.commands import END
from towpath.flow import Flow
from towpath.graph.blueprint import Blueprint
from towpath.graph.check.source import Alternative, SendTo, goto_alternatives, router_alternatives
from towpath.graph.nodes.callables import bare_calls, flow_used_by, literal_gotos, literal_results
from towpath.graph.nodes.routing import EdgeRouter


class Choice(NamedTuple):
    """The choice that a router, or a node with gotos, makes.

    One of its `alternatives` is taken, and the run goes on at all the nodes in that one.
    """

    alternatives: list[frozenset[str]]
    is_open: bool  # Whether it may also lead to nodes that its code does not name.
    unknown_targets: list[str]  # What its code can return that leads to no node.
    is_goto: bool = False

    @property
    def targets(self) -> frozenset[str]:
        return frozenset().union(*self.alternatives)


def choices_of(blueprint: Blueprint) -> dict[str, list[Choice]]:
    """Return the choices that are made after each node that has any."""
    known = {*blueprint.nodes, END}
    choices = {
        source: [_of_router(router, known) for router in routers]
        for source, routers in blueprint.routers.items()
    }
    for name, spec in blueprint.nodes.items():
        from_inside = list(_gotos_from_inside(flow_used_by(spec.action)))
        alternatives = goto_alternatives(spec.action) + from_inside
        if alternatives or spec.ends:
            choice = _choice_among(alternatives or [None], spec.ends or None, known)
            optional = [frozenset[str]()] if from_inside else []
            choice = choice._replace(alternatives=choice.alternatives + optional, is_goto=True)
            choices.setdefault(name, []).append(choice)
    for name, spec in blueprint.nodes.items():
        if spec.resilience.fallback is not None and (
            alternatives := goto_alternatives(spec.resilience.fallback)
        ):
            choices.setdefault(name, []).append(
                _choice_among([*alternatives, frozenset()], None, known)
            )
    return choices


def failure_routes_of(blueprint: Blueprint) -> dict[str, Choice]:
    """Return where each node's failure can lead, in place of its edges and routers."""
    known, failure_routes = {*blueprint.nodes, END}, {}
    for name in blueprint.nodes:
        alternatives: list[Alternative] = [
            frozenset([edge.target]) for edge in blueprint.error_edges.get(name, ())
        ]
        if (handler := blueprint.handler_of(name)) is not None:
            alternatives += [
                *goto_alternatives(handler),
                *(frozenset([it]) for it in literal_gotos(handler)),
            ]
        if alternatives:
            failure_routes[name] = _choice_among(alternatives, None, known)
    return failure_routes


def guessed_targets(blueprint: Blueprint, nodes: Collection[str]) -> dict[str, list[str]]:
    """Return where each node's choices can lead, for a picture.

    A target that the code computes is guessed to be END, or any node that nothing else leads to.
    """
    choices = {name: each for name, each in choices_of(blueprint).items() if name in nodes}
    targets = {
        name: set[str]().union(*(it.targets for it in each)) for name, each in choices.items()
    }
    led_to = {join.target for join in blueprint.joins}.union(
        *blueprint.edges.values(), *targets.values()
    )
    for name, each in choices.items():
        if any(choice.is_open for choice in each):
            targets[name] |= blueprint.nodes.keys() - led_to | {END}
    return {
        name: sorted(it for it in each if it in nodes or it == END)
        for name, each in targets.items()
    }


def _of_router(router: EdgeRouter, known: Collection[str]) -> Choice:
    ends, alternatives = router.ends, router_alternatives(router.path)
    if ends is None:
        return _choice_among(alternatives, None, known)
    if bare_calls(router.path) is not None:
        # A library uses one router for many graphs, and maps only what it can choose in this one.
        return _choice_among([None], ends.values(), known)
    mapped = [
        alternative
        and frozenset(it if isinstance(it, SendTo) else ends.get(it) for it in alternative)
        for alternative in alternatives
    ]
    chosen = [
        *(it for alternative in alternatives for it in alternative or ()),
        *(literal_results(router.path) or ()),
    ]
    unmapped = {it for it in chosen if isinstance(it, str) and it not in ends}
    choice = _choice_among(mapped, ends.values(), known)
    return choice._replace(unknown_targets=sorted({*choice.unknown_targets, *unmapped}))


def _choice_among(
    alternatives: list[Alternative], declared: Collection[str] | None, known: Collection[str]
) -> Choice:
    """Join the alternatives that were read from the code with the targets that are declared."""
    named = [_names(alternative, known) for alternative in alternatives]
    found = [alternative for alternative in named if alternative is not None]
    unseen = set(declared or ()) if None in named else set(declared or ()).difference(*found)
    found += [frozenset([name]) for name in sorted(unseen)]
    literals = (
        it.node if isinstance(it, SendTo) else it
        for alternative in alternatives
        for it in alternative or ()
    )
    unknown_targets = sorted({it for it in literals if isinstance(it, str) and it not in known})
    return Choice(list(dict.fromkeys(found)), None in named and declared is None, unknown_targets)


def _names(alternative: Alternative, known: Collection[str]) -> frozenset[str] | None:
    """Return the nodes of an alternative, or None if it is computed or names an unknown one."""
    names: list[Any] = [it.node if isinstance(it, SendTo) else it for it in alternative or ()]
    is_read = alternative is not None and all(name in known for name in names)
    return frozenset(map(str.__str__, names)) if is_read else None


def _gotos_from_inside(flow: Flow | None) -> Iterator[Alternative]:
    """Yield the gotos that a subgraph's nodes send to its parent."""
    program = getattr(flow, "_program", None)
    for action in program.actions.values() if program is not None else ():
        yield from goto_alternatives(action, to_parent=True)
