"""What changed in a state graph's values since the last checkpoint.

Changes are taken after the reducers have run, so reading never needs a reducer. A change sets a
value, appends to a list, patches a dict, or drops a key.
"""

from collections.abc import Container, Iterable, Mapping
from typing import Any

from towpath.journal.baseline import APPEND, DROP, PATCH, SET, Baseline, Change
from towpath.journal.codec.encoding import Codec

# A snapshot is written once reading back to the last one costs this much more than reading a new
# one. So snapshots add a fixed share to the file, and a list that only grows never needs one.
_SNAPSHOT_RATIO, _SNAPSHOT_SLACK = 3, 32_768
_CHECKPOINT_COST, _TASK_COST = 100, 50


class StateLedger:
    def __init__(self, codec: Codec, untracked: Container[str] = ()) -> None:
        self._codec = codec
        self._untracked = untracked
        self._baselines: dict[str, Baseline] = {}
        self._cost: int | None = None  # Of reading back to the last snapshot, if there is one.
        self._quiet_steps = 0
        self._is_untouched = False
        self._lent: Container[str] = ()
        self._just_stored: Container[str] = ()

    def adopt(self, state: Mapping[str, Any], cost: int) -> None:
        """Start from a state that has been read from the journal."""
        self._snapshot(state)
        self._cost = cost

    def take_over(self, earlier: "StateLedger", shared: Container[str]) -> dict[str, Any] | None:
        """Start from where an earlier run left off, and give its state without reading the journal.

        The lists in `shared` keep their older items. If one has been changed, it gives None.
        """
        state, baselines = {}, {}
        for key, baseline in earlier._baselines.items():
            if key in self._untracked:
                return None
            if key in shared and baseline.length:
                state[key], baselines[key] = baseline.lend(self._codec), baseline
                if state[key] is None:
                    return None
            else:
                state[key], baselines[key] = baseline.load(), Baseline(self._codec, key)
                baselines[key].set(state[key])
        self._baselines, self._cost = baselines, earlier._cost
        self._lent = {key for key, it in baselines.items() if it is earlier._baselines[key]}
        return state

    def trust(self, through_the_input: bool) -> None:
        """No user's code will run between the restoring of the state and the next checkpoint.

        With `through_the_input`, only reducers will until the one after that.
        """
        self._is_untouched, self._quiet_steps = True, 1 + through_the_input

    def length_of(self, key: str) -> int:
        return self._baselines[key].length if key in self._baselines else 0

    @property
    def size(self) -> int:
        return sum(baseline.size for baseline in self._baselines.values())

    def changes(
        self, state: Mapping[str, Any], keys: Iterable[str], tasks: int
    ) -> tuple[bool, dict[str, Change]]:
        if is_quiet := self._quiet_steps > 0:
            self._quiet_steps -= 1
        if self._is_untouched:
            self._is_untouched = False
            keys = [key for key in keys if key not in state or key not in self._baselines]
        if self._cost is None:
            return True, self._snapshot(state)
        changes = self._just_stored = self.differences(state, keys, is_quiet)
        self._cost += cost_of(changes, tasks)
        excess = self._cost - _SNAPSHOT_SLACK
        if excess > 0 and excess > _SNAPSHOT_RATIO * self.size:
            return True, self._snapshot(state)
        return False, changes

    def differences(
        self, state: Mapping[str, Any], keys: Iterable[str], is_quiet: bool = False
    ) -> dict[str, Change]:
        baselines, changes = self._baselines, {}
        for key in keys:
            if key not in state:
                if baselines.pop(key, None) is not None:
                    changes[key] = DROP, self._codec.store(None, key)
                continue
            if key not in baselines:
                if key in self._untracked:
                    continue
                baselines[key] = Baseline(self._codec, key)
            change = baselines[key].change_to(state[key], is_quiet and key in self._lent)
            if change is not None:
                changes[key] = change
        return changes

    def strays(self, state: Mapping[str, Any]) -> list[str]:
        others = (pair for pair in self._baselines.items() if pair[0] not in self._just_stored)
        return [key for key, baseline in others if baseline.witness.saw_a_change()]

    def _snapshot(self, state: Mapping[str, Any]) -> dict[str, Change]:
        keys = [key for key in state if key not in self._untracked]
        self._baselines = {key: Baseline(self._codec, key) for key in keys}
        changes = {key: self._baselines[key].set(state[key]) for key in keys}
        self._cost = cost_of(changes, 0)
        return changes


def cost_of(changes: Mapping[str, Change], tasks: int) -> int:
    """Roughly the bytes that a reader goes through to pass one step."""
    cost = _CHECKPOINT_COST + _TASK_COST * tasks
    for _, stored in changes.values():
        cost += len(stored.data)
    return cost


def apply_changes(changes: Iterable[Change]) -> Any:
    """One key's value from its changes, oldest first. The first of them is a set."""
    value: Any = None
    for operation, stored in changes:
        content = stored.load()
        if operation == SET:
            value = content
        elif operation == APPEND:
            value += content
        else:
            changed, removed = content if type(content) is tuple else (content, ())
            for key in removed:
                del value[key]
            value.update(changed)
    return value


def readable(change: Change) -> dict[str, Any]:
    operation, content = change[0], change[1].load()
    if operation == PATCH and type(content) is tuple:
        return {PATCH: content[0], "remove": content[1]}
    return {operation: content}
