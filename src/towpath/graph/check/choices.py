"""Every choice that a graph can make: what it declares, refined by what its code says."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from towpath.core.superstep.commands import END
from towpath.flow import Flow
from towpath.graph.blueprint import Blueprint
from towpath.graph.check.source import SendTo, Way, goto_ways, router_ways
from towpath.graph.nodes.callables import flow_used_by, literal_gotos, literal_results
from towpath.graph.nodes.routing import EdgeRouter


class Choice(NamedTuple):
    """A router, or a node's gotos. One of its `ways` is taken, and each leads to all its nodes."""

    ways: list[frozenset[str]]
    is_open: bool  # It may also lead where nobody can tell.
    strays: list[str]  # What its code can return, and the graph has no place for.
    is_goto: bool = False

    @property
    def targets(self) -> frozenset[str]:
        return frozenset().union(*self.ways)


def choices_of(blueprint: Blueprint) -> dict[str, list[Choice]]:
    known = {*blueprint.nodes, END}
    choices = {
        source: [_of_router(router, known) for router in routers]
        for source, routers in blueprint.routers.items()
    }
    for name, spec in blueprint.nodes.items():
        from_inside = list(_gotos_from_inside(flow_used_by(spec.action)))
        ways = goto_ways(spec.action) + from_inside
        if ways or spec.ends:
            choice = _refined(ways or [None], spec.ends or None, known)
            optional = [frozenset[str]()] if from_inside else []
            choice = choice._replace(ways=choice.ways + optional, is_goto=True)
            choices.setdefault(name, []).append(choice)
    for name, spec in blueprint.nodes.items():
        if spec.resilience.fallback is not None and (ways := goto_ways(spec.resilience.fallback)):
            choices.setdefault(name, []).append(_refined([*ways, frozenset()], None, known))
    return choices


def detours_of(blueprint: Blueprint) -> dict[str, Choice]:
    """Where a node's failure can lead, in place of its edges and routers."""
    known, detours = {*blueprint.nodes, END}, {}
    for name in blueprint.nodes:
        ways: list[Way] = [frozenset([edge.target]) for edge in blueprint.error_edges.get(name, ())]
        if (handler := blueprint.handler_of(name)) is not None:
            ways += [*goto_ways(handler), *(frozenset([it]) for it in literal_gotos(handler))]
        if ways:
            detours[name] = _refined(ways, None, known)
    return detours


def guessed_targets(blueprint: Blueprint, nodes: Collection[str]) -> dict[str, list[str]]:
    """For a picture. A computed target may be END, or any node that nothing else leads to."""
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
    ends, ways = router.ends, router_ways(router.path)
    if ends is None:
        return _refined(ways, None, known)
    mapped = [
        way and frozenset(it if isinstance(it, SendTo) else ends.get(it) for it in way)
        for way in ways
    ]
    chosen = [*(it for way in ways for it in way or ()), *(literal_results(router.path) or ())]
    unmapped = {it for it in chosen if isinstance(it, str) and it not in ends}
    choice = _refined(mapped, ends.values(), known)
    return choice._replace(strays=sorted({*choice.strays, *unmapped}))


def _refined(ways: list[Way], declared: Collection[str] | None, known: Collection[str]) -> Choice:
    named = [_names(way, known) for way in ways]
    found = [way for way in named if way is not None]
    unseen = set(declared or ()) if None in named else set(declared or ()).difference(*found)
    found += [frozenset([name]) for name in sorted(unseen)]
    literals = (it.node if isinstance(it, SendTo) else it for way in ways for it in way or ())
    strays = sorted({it for it in literals if isinstance(it, str) and it not in known})
    return Choice(list(dict.fromkeys(found)), None in named and declared is None, strays)


def _names(way: Way, known: Collection[str]) -> frozenset[str] | None:
    names: list[Any] = [it.node if isinstance(it, SendTo) else it for it in way or ()]
    is_read = way is not None and all(name in known for name in names)
    return frozenset(map(str.__str__, names)) if is_read else None


def _gotos_from_inside(flow: Flow | None) -> Iterator[Way]:
    program = getattr(flow, "_program", None)
    for action in program.actions.values() if program is not None else ():
        yield from goto_ways(action, to_parent=True)
