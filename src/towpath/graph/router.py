"""A conditional edge: from what its function returns to the nodes and Sends of the next step."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from towpath.core.commands import Send
from towpath.core.names import listing
from towpath.graph.actions import calls_of, is_runnable, literal_results, state_annotation


class Router:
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
