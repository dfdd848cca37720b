"""Keeping a run's book in the journal, and the index of business keys in step with it."""

from collections.abc import Sequence
from typing import cast

from towpath.core.book import Book, EffectRecord
from towpath.core.book_events import BookEvent, EffectStarted
from towpath.core.values import Stored
from towpath.journal.base import KeyRow, book_scope
from towpath.journal.reader import ThreadReader
from towpath.journal.writer import ThreadWriter


def read_book(reader: ThreadReader, run_id: str) -> Book:
    return Book(cast(BookEvent, it.event) for it in reader.forwards(book_scope(run_id)))


def repeatable_after(reader: ThreadReader, run_id: str, seq: int) -> list[EffectRecord]:
    """The effects that were called after this event, and that another run would call again."""
    recorded = list(reader.forwards(book_scope(run_id)))
    later = {it.event.key for it in recorded if it.seq > seq and type(it.event) is EffectStarted}
    book = Book(cast(BookEvent, it.event) for it in recorded)
    return [it for it in book.effects.values() if it.key in later and it.would_repeat]


class BookWriter:
    """With no `writer`, the book is only kept in memory."""

    def __init__(self, book: Book, run_id: str, writer: ThreadWriter | None) -> None:
        self.book = book
        self.run_id = run_id
        self.writer = writer

    def record(self, event: BookEvent, tells_others: bool = True) -> None:
        """It goes out with the next commit. `tells_others` is about an effect's business key."""
        self.book.add(event)
        if self.writer is None:
            return
        record = self.book.effects.get(getattr(event, "key", ""))
        if tells_others and record is not None and record.intent.is_business:
            self.writer.stage_with_key(book_scope(self.run_id), [event], self.row_of(record))
        else:
            self.writer.stage(book_scope(self.run_id), [event])

    def claim(self, events: Sequence[BookEvent], row: KeyRow) -> bool:
        """Commit these together with the key's new row, unless another run has been quicker."""
        assert self.writer is not None
        if not self.writer.commit_claim(book_scope(self.run_id), events, row):
            return False
        for event in events:
            self.book.add(event)
        return True

    def commit(self) -> None:
        if self.writer is not None:
            self.writer.commit()

    def shared_row(self, key: str) -> KeyRow | None:
        """A business key's, as this and other runs have left it."""
        if self.writer is None:
            return None
        self.writer.commit()
        try:
            return self.writer.journal.key(key)
        except Exception as error:
            self.writer.refuse(error)  # No fault of the task's: the run stays as it is.
            raise

    def row_of(self, record: EffectRecord) -> KeyRow:
        intent, run = record.intent, self.run_id
        result = record.result.data if isinstance(record.result, Stored) else None
        status = record.status.value
        return KeyRow(intent.key, intent.name, status, intent.generation, b"", result, run, (), 0)
