"""Reading a whole journal for damage. It needs no user code."""

from collections.abc import Iterator

from towpath.core.errors import DamagedJournalError
from towpath.core.events import STATUS_EVENTS, run_status_after
from towpath.journal.base import END_OF_THREAD, ROOT, Journal
from towpath.journal.entries import check_values, damaged
from towpath.journal.reader import ThreadReader


def damage_in(journal: Journal) -> Iterator[str]:
    """The first that is found in each thread."""
    for thread in dict.fromkeys(run.thread for run in reversed(journal.runs())):
        try:
            verify_thread(ThreadReader(journal, thread))
        except DamagedJournalError as error:
            if journal.runs(thread=thread, limit=1):  # Else it has just been pruned.
                yield str(error)


def verify_thread(reader: ThreadReader) -> None:
    journal, thread = reader.journal, reader.thread
    runs = journal.runs(thread=thread)
    for entry in reader.entries(None, 1, END_OF_THREAD, backwards=False):
        check_values(entry, journal, thread)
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
