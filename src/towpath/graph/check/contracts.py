"""Faults that the nodes' `reads` and `writes` show before a graph runs."""

from collections.abc import Iterable, Iterator, Mapping, Set

from towpath.common.text import listing
from towpath.core.superstep.commands import START
from towpath.graph.blueprint import Blueprint
from towpath.graph.check.explore import Position
from towpath.graph.check.findings import Finding, reachable
from towpath.graph.check.source import SendTo, goto_ways, router_ways


def parallel_writes(blueprint: Blueprint, positions: Iterable[Position]) -> Iterator[Finding]:
    clashes: dict[str, set[str]] = {}
    for due in {position.due - {START} for position in positions}:
        writers: dict[str, list[str]] = {}
        for name in due:
            for key in blueprint.nodes[name].writes or ():
                writers.setdefault(key, []).append(name)
        for key, names in writers.items():
            channel = blueprint.channels.get(key)
            if names[1:] and channel is not None and not channel._takes_many:
                clashes.setdefault(key, set()).update(names)
    for name in sorted(_sent_to(blueprint) & blueprint.nodes.keys()):
        for key in blueprint.nodes[name].writes or ():
            if key in blueprint.channels and not blueprint.channels[key]._takes_many:
                clashes.setdefault(key, set()).add(name)
    for key, clashing in sorted(clashes.items()):
        yield Finding(
            "parallel_write",
            sorted(clashing),
            f"{'' if len(clashing) > 1 else 'Several Sends to '}{listing(sorted(clashing))} "
            f"can run in the same step, and each writes {key!r}, "
            "which takes one value a step.",
            f"Give it a reducer, as in `{key}: Annotated[list, operator.add]`, or give each node "
            "a key of its own.",
        )


def _sent_to(blueprint: Blueprint) -> set[str]:
    ways = [
        way for each in blueprint.routers.values() for it in each for way in router_ways(it.path)
    ]
    ways += [way for spec in blueprint.nodes.values() for way in goto_ways(spec.action)]
    return {it.node for way in ways for it in way or () if isinstance(it, SendTo)}


def unwritten_reads(blueprint: Blueprint, targets: Mapping[str, Set[str]]) -> Iterator[Finding]:
    """Unless an input_schema says which keys are input, those that the first nodes read are."""
    nodes, has_schema = blueprint.nodes, blueprint.input is not blueprint.state
    first_reads = {key for name in targets[START] for key in nodes[name].reads or ()}
    given = blueprint.schemas[blueprint.input].channels.keys() if has_schema else first_reads
    wanted = {key for spec in nodes.values() for key in spec.reads or ()}
    for key in sorted((wanted & blueprint.channels.keys()) - given):
        writers = [
            name
            for name, spec in nodes.items()
            if spec.writes is None or key in spec.writes or blueprint.handler_of(name) is not None
        ]
        later = reachable([it for name in writers for it in targets[name]], targets.__getitem__)
        readers = [
            name for name, it in nodes.items() if key in (it.reads or ()) and name not in later
        ]
        if readers:
            as_input = "add it to the input_schema" if has_schema else "name it in an input_schema"
            yield Finding(
                "unwritten_read",
                readers,
                f"{key!r} is read by {listing(readers)}, and no node before that writes it.",
                f"Write it in an earlier node or, if it is an input, {as_input}.",
            )
