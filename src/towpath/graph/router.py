"""A conditional edge: from what its function returns to the nodes and Sends of the next step."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

from towpath.core.errors import InvalidUpdateError
from towpath.core.names import did_you_mean, listing
from towpath.core.step_rule import END, START
from towpath.execution.callables import is_async
from towpath.graph.actions import with_injection
from towpath.graph.types import Send


class Router:
    def __init__(
        self,
        source: str,
        path: Callable[..., Any],
        path_map: Mapping[Hashable, str] | Sequence[str] | None,
    ) -> None:
        self.source = source
        self.name: str = getattr(path, "__name__", "condition")
        self.call = with_injection(path)
        self.is_async = is_async(path)
        self.targets: dict[Hashable, str] | None = None
        if isinstance(path_map, Mapping):
            self.targets = dict(path_map)
        elif path_map is not None:
            self.targets = {name: name for name in path_map}

    def follow(
        self, choice: Any, nodes: Collection[str], names: list[str], sends: list[Send]
    ) -> None:
        """Add where the choice leads to `names` and `sends`."""
        for each in choice if isinstance(choice, list | tuple) else (choice,):
            if isinstance(each, Send):
                if each.node == END:
                    raise InvalidUpdateError("Cannot send a packet to the END node.")
                sends.append(Send(self._known(each.node, nodes), each.arg))
            elif (target := each if self.targets is None else self._look_up(each)) != END:
                names.append(self._known(target, nodes))

    def _look_up(self, choice: Any) -> str:
        assert self.targets is not None
        try:
            return self.targets[choice]
        except KeyError as error:
            error.add_note(f"{self._who()} may return {listing(self.targets)}, as its map says.")
            raise

    def _known(self, name: Any, nodes: Collection[str]) -> str:
        if not isinstance(name, str) or name == START:
            raise ValueError(
                f"Branch did not return a valid destination. {self._who()} returned {name!r:.80}. "
                "Return a node's name, END, a Send, or a list of them."
            )
        if name not in nodes:
            raise ValueError(
                f"{self._who()} chose {name!r}, and there is no such node."
                + (did_you_mean(name, nodes) or " Add the node, or return END.")
            )
        return str.__str__(name)

    def _who(self) -> str:
        return f"The router {self.name!r} after {self.source!r}"
