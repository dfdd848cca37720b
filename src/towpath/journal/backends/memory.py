"""The journal in memory. It holds the same bytes, and keeps the same rules, as one on disk."""

import threading
import time
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from itertools import islice, takewhile
from operator import attrgetter
from typing import Unpack

from towpath.core.status import AT_WORK, ENDED, RunStatus
from towpath.journal.protocols import (
    ROOT,
    Append,
    Entry,
    FlowId,
    Headcount,
    Holder,
    Journal,
    KeyRow,
    KeyTakenError,
    KeyWrite,
    Lease,
    Remark,
    RunQuery,
    RunRow,
    first_token,
    folded,
    id_taken,
    is_of,
    lease_lost,
)

_SEQ = attrgetter("seq")
_DUE_AT = attrgetter("due_at")


@dataclass
class _Thread:
    token: int = 0
    owner: str | None = None
    expires_at: float = 0.0
    entries: list[Entry] = field(default_factory=list)
    nested: dict[str, list[Entry]] = field(default_factory=dict)
    run_ids: list[str] = field(default_factory=list)


class MemoryJournal(Journal):
    name = ":memory:"
    is_durable = False

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._threads: dict[str, _Thread] = {}
        self._runs: dict[str, RunRow] = {}
        self._notes: dict[tuple[str, str], tuple[bytes, float | None]] = {}
        self._bells: list[Callable[[], object]] = []
        self._keys: dict[str, KeyRow] = {}
        self._mail: dict[str, tuple[str, bytes]] = {}
        self._remarks: dict[str, dict[str, list[Remark]]] = {}  # By run and kind.

    def holder(self, thread: str) -> Holder | None:
        with self._lock:
            held = self._threads.get(thread)
            if held is None or held.owner is None:
                return None
            return Holder(held.owner, held.expires_at - time.time(), held.token)

    def claim(self, thread: str, owner: str, seconds: float, oust: str | None) -> Lease | None:
        with self._lock:
            held = self._threads.setdefault(thread, _Thread(first_token()))
            now = time.time()
            if held.owner not in (None, oust) and held.expires_at > now:
                return None
            held.owner, held.expires_at = owner, now + seconds
            held.token += 1
            return Lease(thread, 0, held.token, seconds)

    def renew(self, leases: Sequence[Lease], seconds: float) -> None:
        with self._lock:
            for lease in leases:
                if (held := self._held_by(lease)) is not None:
                    held.expires_at = time.time() + seconds

    def release(self, lease: Lease) -> None:
        with self._lock:
            if (held := self._held_by(lease)) is not None:
                held.owner = None

    def append(self, append: Append) -> None:
        lease, entries, runs, keys, remarks, unchanged = append
        with self._lock:
            held = self._held_by(lease)
            if held is None:
                raise lease_lost(lease)
            for run in runs:
                if self._runs.get(run.id, run).thread != run.thread:
                    raise id_taken(run)
            if unchanged is not None and self._runs.get(unchanged.id) != unchanged:
                raise KeyTakenError
            if keys:
                self._write_keys(keys)
            held.entries += entries
            for entry in entries:
                if entry.scope != ROOT:
                    held.nested.setdefault(entry.scope, []).append(entry)
            for run in runs:
                if run.id not in self._runs:
                    held.run_ids.append(run.id)
                self._runs[run.id] = run
            for batch in remarks:
                kept = self._remarks.setdefault(batch.run, {}).setdefault(batch.kind, [])
                kept += batch.new
                del kept[: -batch.keep]
        for ring in self._bells if runs else ():
            ring()

    def entries(
        self, thread: str, scope: str | None, first: int, last: int, backwards: bool, limit: int
    ) -> list[Entry]:
        with self._lock:
            held = self._threads.get(thread) or _Thread()
            entries = held.entries if scope is None else held.nested.get(scope, [])
            start, stop = (
                bisect_left(entries, first, key=_SEQ),
                bisect_right(entries, last, key=_SEQ),
            )
            if backwards:
                return entries[max(start, stop - limit) : stop][::-1]
            return entries[start : min(stop, start + limit)]

    def scopes(self, thread: str) -> list[str]:
        with self._lock:
            return list((self._threads.get(thread) or _Thread()).nested)

    def payload(self, thread: str, seq: int) -> bytes:
        return self.entries(thread, None, seq, seq, False, 1)[0].payload or b""

    def runs(self, *, limit: int | None = None, **query: Unpack[RunQuery]) -> list[RunRow]:
        id, thread, cursor = query.get("id"), query.get("thread"), query.get("older_than")
        with self._lock:
            if id is not None:
                ids = [id] if id in self._runs else []
            elif thread is not None:
                ids = (self._threads.get(thread) or _Thread()).run_ids
            else:
                ids = list(self._runs)
            older = self._runs if cursor is None else self._older_than(cursor)
            found = (self._runs[id] for id in reversed(ids) if id in older)
            found = (run for run in found if _matches(run, query))
            if query.get("by_wake_time"):
                return sorted((it for it in found if it.wake_at), key=attrgetter("wake_at"))[:limit]
            return list(islice(found, limit))

    def census(self, status: RunStatus | None = None) -> list[Headcount]:
        times: dict[tuple[str, RunStatus], list[float]] = {}
        for run in self.runs(status=status):
            times.setdefault((run.flow, run.status), []).append(run.updated_at)
        return [Headcount(*group, len(it), min(it), max(it)) for group, it in times.items()]

    def remarks(self, run: str, kind: str, after: int = 0) -> list[Remark]:
        with self._lock:
            kept = self._remarks.get(run, {}).get(kind, [])
            return kept[bisect_right(kept, after, key=attrgetter("number")) :]

    def last_remark(self, run: str, kind: str) -> int:
        with self._lock:
            kept = self._remarks.get(run, {}).get(kind)
            return kept[-1].number if kept else 0

    def _timers(self, flows: Collection[FlowId], now: float, limit: int) -> list[RunRow]:
        with self._lock:
            timed = [it for it in self._runs.values() if it.wake_at is not None]
        own = (run for run in timed if run.due_at <= now and is_of(run, flows))
        return sorted(own, key=_DUE_AT)[:limit]

    def _queued(self, flows: Collection[FlowId], limit: int) -> list[RunRow]:
        with self._lock:
            open = [run for run in self._runs.values() if run.status not in ENDED]
        firsts = {run.line: run for run in reversed(open) if run.line is not None}
        own = (run for run in open if run.status is RunStatus.QUEUED and is_of(run, flows))
        ready = (run for run in own if firsts.get(run.line or "", run) is run)
        return sorted(ready, key=_DUE_AT)[:limit]

    def at_work(self) -> list[tuple[RunRow, Holder | None]]:
        return [(run, self.holder(run.thread)) for it in AT_WORK for run in self.runs(status=it)]

    def next_timer(self, after: float) -> float | None:
        with self._lock:
            times = [
                *(it.wake_at for it in self._runs.values()),
                *(at for _, at in self._notes.values()),
            ]
        return min((at for at in times if at is not None and at > after), default=None)

    def watch(self, ring: Callable[[], object], stop: threading.Event) -> None:
        self._bells.append(ring)
        ring()
        stop.wait()
        self._bells.remove(ring)

    def notes(
        self,
        kind: str,
        name: str | None = None,
        due: float | None = None,
        skip_damaged: bool = False,
    ) -> dict[str, bytes]:
        return {
            its_name: note
            for (its_kind, its_name), (note, at) in sorted(self._notes.copy().items())
            if its_kind == kind and name in (None, its_name)
            if due is None or (at is not None and at <= due)
        }

    def put_note(
        self,
        kind: str,
        name: str,
        note: bytes | None,
        due_at: float | None = None,
        lease: Lease | None = None,
    ) -> None:
        if lease is not None and self._held_by(lease) is None:
            raise lease_lost(lease)
        if note is None:
            self._notes.pop((kind, name), None)
        else:
            self._notes[kind, name] = note, due_at
        for ring in self._bells:
            ring()

    def forget_key(self, row: KeyRow) -> None:
        with self._lock:
            if self._keys.get(row.key) == row:
                del self._keys[row.key]

    def key(self, key: str) -> KeyRow | None:
        return self._keys.get(key)

    def post(self, thread: str, id: str, message: bytes) -> None:
        with self._lock:
            self._mail[id] = thread, message

    def mail(self, thread: str) -> dict[str, bytes]:
        with self._lock:
            return {id: message for id, (to, message) in self._mail.items() if to == thread}

    def addressees(self) -> set[str]:
        with self._lock:
            return {thread for thread, _ in self._mail.values()}

    def discard(self, id: str) -> None:
        with self._lock:
            self._mail.pop(id, None)

    def erase(self, lease: Lease) -> None:
        with self._lock:
            held = self._held_by(lease)
            if held is None:
                raise lease_lost(lease)
            for id in held.run_ids:
                del self._runs[id]
                self._remarks.pop(id, None)
            self._mail = {id: it for id, it in self._mail.items() if it[0] != lease.thread}
            del self._threads[lease.thread]

    def excise(self, lease: Lease, gaps: Sequence[Entry], run_ids: Collection[str]) -> None:
        with self._lock:
            held = self._held_by(lease)
            if held is None:
                raise lease_lost(lease)
            for gap in gaps:
                ends = (
                    bisect_left(held.entries, it, key=_SEQ) for it in (gap.seq, gap.seq + gap.size)
                )
                held.entries[slice(*ends)] = [gap]
            held.nested = {}
            for entry in (entry for entry in held.entries if entry.scope != ROOT):
                held.nested.setdefault(entry.scope, []).append(entry)
            held.run_ids = [id for id in held.run_ids if id not in run_ids]
            for id in run_ids:
                del self._runs[id]
                self._remarks.pop(id, None)

    def close(self) -> None:
        """There is nothing to let go of, and the runs stay readable."""

    def _write_keys(self, writes: Sequence[KeyWrite]) -> None:
        for row, is_claim in writes:
            held = self._keys.get(row.key)
            if is_claim and row.version != (0 if held is None else held.version):
                raise KeyTakenError
        for row, is_claim in sorted(writes, key=lambda write: not write.is_claim):
            held = self._keys.get(row.key)
            if is_claim:
                self._keys[row.key] = row._replace(version=row.version + 1)
            elif held is not None and held.run == row.run:
                self._keys[row.key] = held._replace(
                    status=row.status, result=row.result, version=held.version + 1
                )

    def _older_than(self, id: str) -> set[str]:
        return set(takewhile(id.__ne__, self._runs)) if id in self._runs else set()

    def _held_by(self, lease: Lease) -> _Thread | None:
        held = self._threads.get(lease.thread)
        return held if held and held.token == lease.token and held.owner is not None else None


def _matches(run: RunRow, query: RunQuery) -> bool:
    search, since, until = query.get("search"), query.get("since"), query.get("until")
    return (
        query.get("thread") in (None, run.thread)
        and query.get("flow") in (None, run.flow)
        and query.get("status") in (None, run.status)
        and (search is None or folded(search) in folded(run.id, run.thread))
        and (since is None or run.created_at >= since)
        and (until is None or run.created_at < until)
        and (run.may_ask or not query.get("may_ask"))
    )
