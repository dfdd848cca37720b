"""An event as one line, for `history` and for progress in a pipe."""

from towpath.cli.summary import gist
from towpath.cli.terminal import coloured, length, printable
from towpath.engine.records import Event


def describe_event(event: Event) -> str:
    subject, _, happened = event.kind.partition("_")
    if event.kind == "checkpoint":
        return printable(f"checkpoint {event.detail}" + (f" of {event.task}" if event.task else ""))
    who = "run" if event.task is None else printable(event.task)
    words = f"{who} {'flow ' if subject == 'flow' else ''}{coloured(happened)}"
    if subject == "task" and (event.attempt or 1) > 1 and happened != "aborted":
        words += f" (attempt {event.attempt})"
    if happened in ("completed", "failed") and event.started_at and event.ended_at:
        words += f" after {length((event.ended_at - event.started_at).total_seconds())}"
    remarks = [printable(event.detail)] if event.detail else []
    if event.error is not None and happened == "failed":
        remarks.insert(0, gist(event.error, with_task=event.error.task != event.task))
    return f"{words}: {'; '.join(remarks)}" if remarks else words
