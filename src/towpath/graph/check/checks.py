"""Faults in a flow's wiring that can be found before it runs."""

from collections.abc import Iterator, Mapping
from graphlib import TopologicalSorter

from towpath.common.text import did_you_mean, listing
from towpath.core.dag.misspellings import Misspelling, misspelt_dependencies
from towpath.core.dag.plan import DagPlan
from towpath.core.superstep.commands import END, START
from towpath.drawing.layout import back_edges
from towpath.flow import Flow
from towpath.graph.blueprint import Blueprint
from towpath.graph.check.choices import choices_of, detours_of
from towpath.graph.check.contracts import parallel_writes, unwritten_reads
from towpath.graph.check.explore import MOST_MOVES, Position, Simulation
from towpath.graph.check.findings import Finding, reachable


def check_flow(flow: Flow, within: str = "", seen: set[int] | None = None) -> Iterator[Finding]:
    seen = set() if seen is None else seen
    seen.add(id(flow))
    if (builder := getattr(flow, "builder", None)) is not None:
        yield from (it._replace(within=within) for it in _Check(builder._blueprint).findings())
    elif not flow._plan.nodes:
        yield Finding("empty", [], "It has no tasks.", "Add each with @flow.task.", within)
    elif isinstance(flow._plan, DagPlan):
        yield from (_misspelt(it, within) for it in misspelt_dependencies(flow._plan))
    for name, inner in flow._nested_flows().items():
        if id(inner) not in seen:
            yield from check_flow(inner, f"{within}/{name}" if within else name, seen)


def _misspelt(slip: Misspelling, within: str) -> Finding:
    fix = f"Add depends_on=[{slip.meant!r}]"
    if slip.parameter != slip.meant:
        fix = f"Did you mean {slip.meant!r}? Correct the name, or add depends_on=[{slip.meant!r}]"
    return Finding(
        "misspelt_dependency",
        [slip.task, slip.meant],
        f"The parameter {slip.parameter!r} of task {slip.task!r} is an input of the run, and not "
        f"the result of task {slip.meant!r}.",
        f"{fix}. If an input is meant, rename it or declare it in an input_schema.",
        within,
    )


class _Check:
    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint = blueprint
        self._choices = choices_of(blueprint)
        self._targets = {it: set(blueprint.edges.get(it, ())) for it in (START, *blueprint.nodes)}
        self._detours = detours_of(blueprint)
        for name, detour in self._detours.items():
            self._targets[name].update(detour.targets)
        for name, choices in self._choices.items():
            self._targets[name].update(*(choice.targets for choice in choices))
        for join in blueprint.joins:
            for source in join.sources:
                self._targets[source].add(join.target)
        self._targets = {name: targets - {END} for name, targets in self._targets.items()}
        self._reached = reachable([START], self._targets.__getitem__)
        self._is_open = any(
            it.is_open for name in self._reached for it in self._choices.get(name, ())
        ) or any(detour.is_open for detour in self._detours.values())

    def findings(self) -> Iterator[Finding]:
        whole = Simulation(self._blueprint, self._choices)
        pairs = [(name, target) for name, each in self._targets.items() for target in sorted(each)]
        once = Simulation(self._blueprint, self._choices, back_edges(self._targets, pairs))
        rough = (
            Simulation(self._blueprint, self._choices, (), self._detours)
            if self._detours
            else whole
        )
        yield from self._unknown_targets()
        yield from self._unreachable()
        yield from self._endless(rough.moves) if rough.is_complete else ()
        yield from self._starved(whole.moves)
        yield from self._run_twice(once.moves)
        yield from self._gotos_beside_edges()
        yield from parallel_writes(self._blueprint, rough.moves)
        yield from () if self._is_open else unwritten_reads(self._blueprint, self._targets)
        if not (rough.is_complete and once.is_complete):
            message = (
                f"It can take more than {MOST_MOVES:,} courses, and only so many were checked."
            )
            yield Finding("incomplete", [], message, "Move side-by-side routers into subgraphs.")

    def _unknown_targets(self) -> Iterator[Finding]:
        for name, choices in self._choices.items():
            for stray in (stray for choice in choices for stray in choice.strays):
                yield Finding(
                    "unknown_target",
                    [name],
                    f"After {name!r}, the code can choose {stray!r}, which leads to no node.",
                    "Add that node, or its path_map entry." + did_you_mean(stray, self._targets),
                )

    def _unreachable(self) -> Iterator[Finding]:
        for name in self._blueprint.nodes if not self._is_open else ():
            if name not in self._reached:
                yield Finding(
                    "unreachable",
                    [name],
                    f"Node {name!r} is unreachable: nothing leads there from START.",
                    "Add an edge to it, or remove it. If a Command goes there, declare that with "
                    "add_node(..., destinations=[...]) on the node that returns it.",
                )

    def _endless(self, moves: Mapping[Position, set[Position]]) -> Iterator[Finding]:
        before: dict[Position, list[Position]] = {position: [] for position in moves}
        for position, following in moves.items():
            for each in following:
                before[each].append(position)
        hopeful = reachable([it for it in moves if not it.due], before.__getitem__)
        doomed = {name for it in moves if it not in hopeful for name in it.due}
        doomed -= {name for it in hopeful for name in it.due}
        # A node that merely runs beside a loop, or after it, is not what keeps the run going.
        inside = {name: self._targets[name] & doomed for name in self._targets if name in doomed}
        closing = back_edges(inside, [(it, to) for it in inside for to in sorted(inside[it])])
        sources: dict[str, list[str]] = {name: [] for name in inside}
        for name, targets in inside.items():
            for target in targets:
                sources[target].append(name)
        trapped = reachable([name for name, _ in closing], sources.__getitem__) - {START}
        if names := [name for name in inside if name in trapped]:
            edges = self._blueprint.edges
            fixed = [f"{it} → {to}" for it in names for to in edges.get(it, ()) if to in trapped]
            also = (
                f" A static edge is always followed: replace one of {listing(fixed)}."
                if fixed
                else ""
            )
            yield Finding(
                "no_end",
                names,
                f"{listing(names)} cannot reach an end: every course from there loops for ever.",
                f"Give the loop a way out, with a router that can return END.{also}",
            )

    def _starved(self, moves: Mapping[Position, set[Position]]) -> Iterator[Finding]:
        for join in dict.fromkeys(self._blueprint.joins):
            ends = ({name for it, name in at.arrived if it == join} for at in moves if not at.due)
            missed = {name for some in ends if some for name in join.sources if name not in some}
            if self._is_open:  # A router that cannot be read may well lead to them.
                missed &= self._reached
            if missing := [name for name in join.sources if name in missed]:
                which = "one of " if missing[1:] else ""
                yield Finding(
                    "starved_join",
                    [join.target, *missing],
                    f"The join into {join.target!r} can starve: a run can end without "
                    f"{which}{listing(missing)}, and then {join.target!r} never runs.",
                    f"Give each of {listing(join.sources)} its own edge to {join.target!r}, and "
                    "add that node with defer=True.",
                )

    def _run_twice(self, moves: Mapping[Position, set[Position]]) -> Iterator[Finding]:
        """`moves` are those of the graph with its loops cut."""
        sources: dict[str, list[str]] = {}
        for name, targets in self._targets.items():
            for target in targets:
                sources.setdefault(target, []).append(name)
        bits = {name: 1 << at for at, name in enumerate(it for it in sources if sources[it][1:])}
        from_here: dict[Position, int] = {}
        twice = 0
        for position in TopologicalSorter(moves).static_order():
            now, later = sum(bits.get(name, 0) for name in position.due), 0
            for following in moves.get(position, ()):
                later |= from_here[following]
            from_here[position], twice = now | later, twice | (now & later)
        for name in (name for name, bit in bits.items() if twice & bit):
            if not all(twice & bits.get(source, 0) for source in sources[name]):
                yield Finding(
                    "runs_twice",
                    [name],
                    f"Node {name!r} can run twice: the branches through {listing(sources[name])} "
                    "reach it in different steps.",
                    f"Add it with defer=True. If all those branches always run, you can instead "
                    f"join them: add_edge([{listing(sources[name])}], {name!r}).",
                )

    def _gotos_beside_edges(self) -> Iterator[Finding]:
        for name, choices in self._choices.items():
            fixed = [it for it in self._blueprint.edges.get(name, ()) if it != END]
            for choice in choices if fixed else ():
                if choice.is_goto and (choice.is_open or not choice.targets <= set(fixed)):
                    yield Finding(
                        "goto_beside_edge",
                        [name, *fixed],
                        f"Node {name!r} returns a Command with goto, and also has a static edge "
                        f"to {listing(fixed)}. Both are followed: a goto does not replace an edge.",
                        f"Remove the edge, and goto {listing(fixed)} where that should run.",
                    )
