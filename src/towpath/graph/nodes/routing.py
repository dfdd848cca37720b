"""A conditional edge: from what its function returns to the nodes and Sends of the next step."""

from collections.abc import Hashable, Mapping, Sequence
from time import perf_counter
from typing import Any

from towpath.common.text import listing
from towpath.core.superstep.commands import Send
from towpath.graph.nodes.callables import calls_of, is_runnable, literal_results, state_annotation
from towpath.runtime.drivers.maybe_async import aresolve

_QUICK_SECONDS, _TRIALS = 0.001, 3


class Branch:
    _trials_left = _TRIALS
    _slow_calls = 0

    def __init__(
        self, source: str, path: Any, path_map: Mapping[Any, str] | Sequence[str] | None
    ) -> None:
        self.source = source
        self.path = path
        own_name = getattr(path, "name" if is_runnable(path) else "__name__", None)
        self.name: str = own_name if own_name and own_name != "<lambda>" else "condition"
        self.who = f"The router {self.name!r} after {source!r}"
        self.calls = calls_of(path)
        self.schema = state_annotation(path)
        self.ends: dict[Hashable, str] | None = None
        if isinstance(path_map, Mapping):
            self.ends = dict(path_map)
        elif (names := literal_results(path) if path_map is None else path_map) is not None:
            self.ends = {name: name for name in names}

    def ask_from_a_loop(self, state: Any) -> Any:
        """The choice, or a coroutine of it.

        A sync router may block, but a thread costs ten steps. So it has one until it proves quick.
        """
        if self.calls.awaited is not None:
            return self.calls.awaited(state)
        if self._trials_left <= 0:
            return self._timed(state)
        from towpath.runtime.drivers.maybe_async import off_the_loop

        return aresolve(off_the_loop(lambda: self._timed(state), would_block_it=True))

    def _timed(self, state: Any) -> Any:
        began = perf_counter()
        try:
            return self.calls.sync(state)  # type: ignore[misc]
        finally:
            if perf_counter() - began > _QUICK_SECONDS:
                self._note_slow_call()
            else:
                self._trials_left -= 1

    def _note_slow_call(self) -> None:
        """One may be the garbage collector's doing. More of them earn ever longer trials."""
        self._slow_calls += 1
        self._trials_left = _TRIALS * self._slow_calls

    def targets(self, choice: Any) -> list[Any]:
        choices = choice if isinstance(choice, list | tuple) else (choice,)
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
