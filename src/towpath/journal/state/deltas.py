"""One key's value as the journal has it, and the change from that to a new value.

What changed in a state graph's values since the last checkpoint.

Changes are taken after the reducers have run, so reading never needs a reducer. A change sets a
value, appends to a list, patches a dict, or drops a key.
"""

from collections.abc import Container, Iterable, Mapping
from operator import is_
from typing import Any

from towpath.core.values import ATOMS, Stored
from towpath.journal.codec.decoding import decode_exactly
from towpath.journal.codec.encoding import Codec, Footprint
from towpath.journal.state.mutation import Mark, MutationDetector

SET, APPEND, PATCH, DROP = "set", "append", "patch", "drop"
Change = tuple[str, Stored]

_KEY_TYPES = frozenset({str, int})
_ABSENT = object()
_NONE_LENT: tuple[int, int, Mark] = 0, 0, (0, 0, 0)  # Items, their bytes, and their witness.


class KeyTracker:
    def __init__(self, codec: Codec, key: str) -> None:
        self._codec = codec
        self._what = f"the state key {key!r}"
        self._data: bytes | None = None  # Of a value that is not followed item by item.
        self._items: list[Any] | None = None
        self._item_data = bytearray()
        self._entries: dict[Any, Any] | None = None
        self._entry_data: dict[Any, bytes] = {}
        self._replaced = 0
        self._is_atom = False
        self.witness = MutationDetector()
        self.size = 0
        self._lent = _NONE_LENT

    @property
    def length(self) -> int:
        return len(self._items or ())

    def lend(self, codec: Codec) -> list[Any] | None:
        """A list for another run to go on from, unless the items lent before have been changed."""
        assert self._items is not None
        count, size, mark = self._lent
        self.witness.rewind(mark)
        if not self.witness.vouches():
            return None
        # Newer items are read from their bytes, since they may hold objects that a node still uses.
        newer, footprint = _list_of(self.length - count, self._item_data[size:]), Footprint()
        self._codec, self._items[count:] = codec, newer
        codec.store(newer, self._what, footprint)
        self.witness.add(footprint, newer)
        self._lent = self.length, len(self._item_data), self.witness.mark()
        return self._items.copy()

    def load(self) -> Any:
        if self._items is not None:
            return _list_of(self.length, self._item_data)
        if self._entries is not None:
            return {key: decode_exactly(self._entry_data[key]) for key in self._entries}
        assert self._data is not None
        return decode_exactly(self._data)

    def set(self, value: Any) -> Change:
        footprint = Footprint()
        stored = self._codec.store(value, self._what, footprint)
        self._data = self._items = self._entries = None
        self.size, self._lent = len(stored.data), _NONE_LENT
        self.witness, self._is_atom = MutationDetector(), type(value) in ATOMS
        if type(value) is list:
            self._items, self._item_data = value.copy(), bytearray(_items_of(stored.data))
            self.witness.add(footprint, value)
        elif type(value) is dict and _KEY_TYPES.issuperset(map(type, value)):
            self._entries = value.copy()
            self._entry_data = {key: self._encode(item) for key, item in value.items()}
            self._replaced = 0
            self.witness.add(footprint, value)
        else:
            self._data = stored.data
            self.witness.add(footprint)
        return SET, stored

    def change_to(self, value: Any, is_trusted: bool = False) -> Change | None:
        """`is_trusted` says that nothing can have changed a list's items since `lend`."""
        if self._is_atom and type(value) in ATOMS:  # The commonest case has nothing to witness.
            stored, last = self._codec.store(value, self._what), self._data
            self._data, self.size = stored.data, len(stored.data)
            return None if stored.data == last else (SET, stored)
        if type(value) is list and self._items is not None:
            return self._change_list(value, self._items, is_trusted)
        if type(value) is dict and self._entries is not None:
            return self._change_dict(value, self._entries)
        before = self._data
        change = self.set(value)
        return None if change[1].data == before else change

    def _change_list(self, value: list[Any], old: list[Any], is_trusted: bool) -> Change | None:
        kept = len(old)
        if len(value) < kept or (value and not old):
            return self.set(value)
        if not (all(map(is_, value, old)) and (is_trusted or self.witness.vouches())):
            before = self._item_data
            whole = self.set(value)
            # Each item's bytes say where it ends, so the same bytes mean the same items.
            if not self._item_data.startswith(before):
                return whole
            return (APPEND, self._codec.store(value[kept:], self._what)) if value[kept:] else None
        added = value[kept:]
        if not added:
            return None
        footprint = Footprint()
        stored = self._codec.store(added, self._what, footprint)
        self.witness.add(footprint, added)
        old += added
        self._item_data += _items_of(stored.data)
        self._resize(len(self._item_data))
        return APPEND, stored

    def _change_dict(self, value: dict[Any, Any], old: dict[Any, Any]) -> Change | None:
        kept = [key for key in old if key in value]
        # A patch can only add keys at the end, and the order is part of the value.
        if not kept or list(value)[: len(kept)] != kept or not set(map(type, value)) <= _KEY_TYPES:
            return self.set(value)
        removed = [key for key in old if key not in value] if len(kept) < len(old) else []
        # A witness also watches values that have been replaced, until they outnumber the rest.
        if self._replaced > len(value) or not self.witness.vouches():
            self.witness, self._replaced, suspects = MutationDetector(), 0, value
        else:
            suspects = {key: it for key, it in value.items() if old.get(key, _ABSENT) is not it}
            self._replaced += len(removed) + len(old.keys() & suspects.keys())
        footprint, changed = Footprint(), {}
        size = self.size - sum(len(self._entry_data.pop(key)) for key in removed)
        for key, item in suspects.items():
            data, before = self._encode(item, footprint), self._entry_data.get(key, b"")
            if data != before:
                changed[key], self._entry_data[key] = item, data
                size += len(data) - len(before)
        self.witness.add(footprint)
        self._entries = value.copy()
        self._resize(max(size, 0))
        if removed:
            return PATCH, self._codec.store((changed, removed), self._what)
        return (PATCH, self._codec.store(changed, self._what)) if changed else None

    def _encode(self, item: Any, footprint: Footprint | None = None) -> bytes:
        return self._codec.store(item, self._what, footprint).data

    def _resize(self, size: int) -> None:
        self._codec.check_size(size, self._what)
        self.size = size


def _items_of(packed_list: bytes) -> memoryview:
    """The bytes after the header, which grows with the list's length."""
    header = {0xDC: 3, 0xDD: 5}.get(packed_list[0], 1)
    return memoryview(packed_list)[header:]


def _list_of(length: int, item_data: bytearray) -> Any:
    return decode_exactly(b"\xdd" + length.to_bytes(4) + item_data)


# A snapshot is written once reading back to the last one costs this much more than reading a new
# one. So snapshots add a fixed share to the file, and a list that only grows never needs one.
_SNAPSHOT_RATIO, _SNAPSHOT_SLACK = 3, 32_768
_CHECKPOINT_COST, _TASK_COST = 100, 50


class DeltaEncoder:
    def __init__(self, codec: Codec, untracked: Container[str] = ()) -> None:
        self._codec = codec
        self._untracked = untracked
        self._baselines: dict[str, KeyTracker] = {}
        self._cost: int | None = None  # Of reading back to the last snapshot, if there is one.
        self._quiet_steps = 0
        self._is_untouched = False
        self._lent: Container[str] = ()
        self._just_stored: Container[str] = ()

    def adopt(self, state: Mapping[str, Any], cost: int) -> None:
        """Start from a state that has been read from the journal."""
        self._snapshot(state)
        self._cost = cost

    def take_over(self, earlier: "DeltaEncoder", shared: Container[str]) -> dict[str, Any] | None:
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
                state[key], baselines[key] = baseline.load(), KeyTracker(self._codec, key)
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
                baselines[key] = KeyTracker(self._codec, key)
            change = baselines[key].change_to(state[key], is_quiet and key in self._lent)
            if change is not None:
                changes[key] = change
        return changes

    def strays(self, state: Mapping[str, Any]) -> list[str]:
        others = (pair for pair in self._baselines.items() if pair[0] not in self._just_stored)
        return [key for key, baseline in others if baseline.witness.saw_a_change()]

    def _snapshot(self, state: Mapping[str, Any]) -> dict[str, Change]:
        keys = [key for key in state if key not in self._untracked]
        self._baselines = {key: KeyTracker(self._codec, key) for key in keys}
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
