"""One key's value as the journal has it, and the change from that to a new value."""

from operator import is_
from typing import Any

from towpath.core.values import ATOMS, Stored
from towpath.journal.codec.decoding import decode_exactly
from towpath.journal.codec.encoding import Codec, Footprint
from towpath.journal.witness import Mark, Witness

SET, APPEND, PATCH, DROP = "set", "append", "patch", "drop"
Change = tuple[str, Stored]

_KEY_TYPES = frozenset({str, int})
_ABSENT = object()
_NONE_LENT: tuple[int, int, Mark] = 0, 0, (0, 0, 0)  # Items, their bytes, and their witness.


class Baseline:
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
        self.witness = Witness()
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
        self.witness, self._is_atom = Witness(), type(value) in ATOMS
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
            self.witness, self._replaced, suspects = Witness(), 0, value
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
