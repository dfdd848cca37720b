"""What a fork means for a run's effects: it may neither repeat one nor build on one undone."""

from collections.abc import Collection, Iterable

from towpath.core.book import EffectRecord
from towpath.core.book_events import EffectStarted
from towpath.core.errors import RunConflictError
from towpath.core.migrations import former_names
from towpath.core.names import listing
from towpath.engine.results import dag_events
from towpath.journal.base import RunRow, book_scope
from towpath.journal.books import read_book
from towpath.journal.reader import ThreadReader


class ForkedEffects:
    def __init__(self, reader: ThreadReader, run: RunRow, may_repeat: bool) -> None:
        self._reader = reader
        self._run = run
        book = read_book(reader, run.id)
        self._undone = book.undone()
        self._standing = [it for it in book.effects.values() if it.would_repeat and not may_repeat]
        recorded = list(reader.forwards(book_scope(run.id)))[::-1]
        self._seqs = {it.event.key: it.seq for it in recorded if type(it.event) is EffectStarted}
        self._names: dict[str, str] | None = None

    @property
    def first_undone(self) -> int | None:
        return min((self._seqs[record.key] for record in self._undone), default=None)

    def check_from(self, seq: int) -> None:
        """For a graph that goes on from the checkpoint with this number."""
        if earlier := [record for record in self._undone if self._seqs[record.key] < seq]:
            raise RunConflictError(
                f"The state at that point counts on effects that were undone: {_listed(earlier)}. "
                f"Fork at {earlier[0].intent.task!r} or before it."
            )
        self._refuse(record for record in self._standing if self._seqs[record.key] > seq)

    def undone_tasks(self) -> set[str]:
        """A DAG's, which its fork must run again."""
        return {self._task_of(record) for record in self._undone}

    def check_tasks_but(self, kept: Collection[str]) -> None:
        self._refuse(record for record in self._standing if self._task_of(record) not in kept)

    def _task_of(self, record: EffectRecord) -> str:
        if self._names is None:
            former = former_names(dag_events(self._reader, self._run))
            tasks = self._reader.start_of(self._run).shape.load()["tasks"]
            self._names = {former.get(name, name): name for name in tasks}
        label = record.intent.site[0].removesuffix("@")
        return self._names.get(label) or self._names.get(label.rpartition("[")[0], label)

    def _refuse(self, records: Iterable[EffectRecord]) -> None:
        if repeated := list(records):
            raise RunConflictError(
                f"This fork would repeat effects of run {self._run.id!r} that stand: "
                f"{_listed(repeated)}. Fork after them, or pass repeat_effects=True "
                "(--repeat-effects)."
            )


def _listed(records: Iterable[EffectRecord]) -> str:
    return listing(f"{it.intent.name} in {it.intent.task}" for it in records)
