"""Reading a whole journal for damage. It needs no user code."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise

from towpath.core.errors import DamagedJournalError
from towpath.core.events import STATUS_EVENTS, run_status_after
from towpath.core.values import Stored
from towpath.journal.base import END_OF_THREAD, ROOT, Journal, RunRow
from towpath.journal.books import read_book
from towpath.journal.entries import check_values, damaged
from towpath.journal.reader import ThreadReader


def damage_in(journal: Journal) -> list[str]:
    """Describe each damaged row, and the first damage that is found in each thread."""
    found: list[str] = []
    for search in (journal.damage, lambda: _damage_in_threads(journal)):
        try:
            for damage in search():
                found.append(damage)
        except DamagedJournalError as error:  # The database cannot read on.
            found.append(str(error))
    return list(dict.fromkeys(found))


def _damage_in_threads(journal: Journal) -> Iterator[str]:
    for thread in journal.threads():
        try:
            verify_thread(ThreadReader(journal, thread))
        except DamagedJournalError as error:
            if not _is_pruned(journal, thread):
                yield str(error)


def _is_pruned(journal: Journal, thread: str) -> bool:
    with suppress(DamagedJournalError):
        return not journal.runs(thread=thread, limit=1)
    return False


def verify_thread(reader: ThreadReader) -> None:
    journal, thread = reader.journal, reader.thread
    runs = journal.runs(thread=thread)
    for entry in reader.entries(None, 1, END_OF_THREAD, backwards=False):
        check_values(entry, journal, thread)
    for later, earlier in pairwise(runs):
        if later.first_seq < earlier.first_seq:
            raise damaged(journal, thread, later.first_seq, f"run {later.id!r} is out of order")
    for run in runs:
        reader.span_of(run)
        if reader.first_start_of(run).flow != run.flow:
            raise damaged(
                journal, thread, run.first_seq, f"run {run.id!r} is listed as {run.flow!r}"
            )
        events = (it.event for it in reader.backwards(ROOT, run.first_seq, run.last_seq))
        last = next(event for event in events if type(event) in STATUS_EVENTS)
        if run_status_after(last) is not run.status:
            raise damaged(
                journal, thread, run.last_seq, f"run {run.id!r} is listed as {run.status}"
            )
        _verify_keys(reader, run)


def _verify_keys(reader: ThreadReader, run: RunRow) -> None:
    """Compare the results of its business keys with its book, which had a checksum before them."""
    for key, record in read_book(reader, run.id).effects.items():
        row = reader.journal.key(key) if record.intent.is_business else None
        if row is None or row.result is None or not isinstance(record.result, Stored):
            continue
        own = (run.id, record.intent.generation, record.status)
        if (row.run, row.generation, row.status) == own and row.result != record.result.data:
            how = f"the business key {key!r} has another result than run {run.id!r} recorded"
            raise damaged(reader.journal, reader.thread, run.first_seq, how)
