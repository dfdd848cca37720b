"""The router of a conditional edge, which chooses the nodes and Sends of the next step."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

from towpath.common import shortcuts
from towpath.common.text import listing
from towpath.core.superstep.commands import Send
from towpath.graph.nodes.callables import (
    bare_calls,
    calls_of,
    is_runnable,
    literal_results,
    state_annotation,
)
from towpath.runtime.drivers.maybe_async import aresolve, off_the_loop


class EdgeRouter:
    """The function and the path map that were given to `add_conditional_edges`.

    Programs see it in `builder.branches`, so `path` and `ends` have the names that LangGraph uses.
    """

    def __init__(
        self, source: str, path: Any, path_map: Mapping[Any, str] | Sequence[str] | None
    ) -> None:
        self.source = source
        self.path = path
        own_name = getattr(path, "name" if is_runnable(path) else "__name__", None)
        self.name: str = own_name if own_name and own_name != "<lambda>" else "condition"
        self.who = f"The router {self.name!r} after {source!r}"  # Messages about it begin so.
        self.calls = calls_of(path)
        self.is_traced = bare_calls(path) is None  # Whether callbacks hear of it.
        self.schema = state_annotation(path)
        self.ends: dict[Hashable, str] | None = None  # This maps each choice to its node.
        if isinstance(path_map, Mapping):
            self.ends = dict(path_map)
        elif (names := literal_results(path) if path_map is None else path_map) is not None:
            self.ends = {name: name for name in names}

    def for_event_loop(self) -> Callable[[Any], Any]:
        """Return a function of the state that gives the choice, or a coroutine, and never blocks.

        A sync router is called on a thread, unless `nonblocking.py` proves that there is no need.
        """
        if self.calls.awaited is not None:
            return self.calls.awaited
        if not self.is_traced:  # Its `ainvoke` would call it on the loop too.
            return self.calls.best(False)  # type: ignore[no-any-return]
        from towpath.graph.nodes.nonblocking import proof_for

        function = self.calls.best(False)
        proof = proof_for(function) if shortcuts.are_on else None

        def choose(state: Any) -> Any:
            if proof is not None and (safe := proof.safe_copy(state)) is not None:
                return safe(state)
            return aresolve(off_the_loop(partial(function, state), would_block_it=True))

        return choose

    def targets(self, choice: Any) -> list[Any]:
        """Return the nodes' names and the Sends that the function's result stands for."""
        choices = choice if isinstance(choice, (list, tuple)) else (choice,)
        targets = [it if isinstance(it, Send) else self._look_up(it) for it in choices]
        if any(target is None for target in targets):
            raise ValueError(
                f"Branch did not return a valid destination. {self.who} returned None. Return a "
                "node's name, END, a Send, or a list of them."
            )
        return targets

    def _look_up(self, choice: Any) -> Any:
        try:
            return choice if self.ends is None else self.ends[choice]
        except KeyError as error:
            error.add_note(f"{self.who} may return {listing(self.ends or ())}, as its map says.")
            raise
