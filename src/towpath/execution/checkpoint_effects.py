"""What going on from a checkpoint, in a new run, means for the effects of the run that made it."""

from collections.abc import Iterable

from towpath.core.book import IN_DOUBT, EffectRecord
from towpath.core.errors import RunConflictError
from towpath.core.names import listing
from towpath.journal.books import first_calls, read_book
from towpath.journal.reader import ThreadReader


class CheckpointEffects:
    def __init__(self, reader: ThreadReader, run_id: str) -> None:
        self.book = read_book(reader, run_id)
        self._seqs = first_calls(reader, run_id) if self.book.effects else {}

    @property
    def first_undone(self) -> int | None:
        return min((self._seqs[record.key] for record in self.book.undone()), default=None)

    def before(self, seq: int) -> list[EffectRecord]:
        return [record for key, record in self.book.effects.items() if self._seqs[key] < seq]

    def repeatable_from(self, seq: int) -> list[EffectRecord]:
        standing = (record for record in self.book.effects.values() if record.would_repeat)
        return [it for it in standing if self._seqs[it.key] > seq or it.status in IN_DOUBT]

    def check_none_undone_before(self, seq: int, or_else: str) -> None:
        if undone := [record for record in self.book.undone() if self._seqs[record.key] < seq]:
            raise RunConflictError(
                f"The state at that point counts on effects that were undone: {listed(undone)}. "
                f"Fork at {undone[0].intent.task!r} or before it{or_else}."
            )


def listed(records: Iterable[EffectRecord]) -> str:
    return listing(dict.fromkeys(f"{it.intent.name} in {it.intent.task}" for it in records))
