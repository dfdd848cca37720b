"""What an import tells its caller: its progress, and what has become of each thread."""

import sys
import time
from dataclasses import dataclass, field

from towpath.common.text import printable
from towpath.core.errors import TowpathError

_PROGRESS_SECONDS = 2.0


@dataclass
class ImportReport:
    """What `import_threads` has done. Its text is what that function prints."""

    imported: list[str] = field(default_factory=list)
    """The threads that were new, or had gone on under LangGraph since the last import."""
    unchanged: list[str] = field(default_factory=list)
    """The threads that an earlier import has brought, and that LangGraph has not touched since."""
    failed: dict[str, str] = field(default_factory=dict)
    """The threads that could not be brought, each with the cause."""
    notes: dict[str, str] = field(default_factory=dict)
    """The imported threads whose history lacks that of some subgraph, each with the cause."""
    items: int = 0
    """How many of the store's items were copied."""
    failed_items: dict[tuple[tuple[str, ...], str], str] = field(default_factory=dict)
    """The items that could not be copied, by namespace and key, each with the cause."""

    def __str__(self) -> str:
        lines = [
            f"Threads: {len(self.imported):,} imported, {len(self.unchanged):,} unchanged, "
            f"{len(self.failed):,} not imported. Store items: {self.items:,} imported, "
            f"{len(self.failed_items):,} not imported."
        ]
        lines += [f"Thread {id!r} was not imported. {why}" for id, why in self.failed.items()]
        lines += [f"Thread {id!r} was imported. {note}" for id, note in self.notes.items()]
        for (namespace, key), why in self.failed_items.items():
            lines.append(f"Item {key!r} in {namespace!r} was not imported. {why}")
        return "\n".join(map(printable, lines))


def cause_of(error: Exception) -> str:
    """Return what a report says of an error."""
    return str(error) if isinstance(error, TowpathError) else f"{type(error).__name__}: {error}"


class Progress:
    """Prints lines to standard error, which suits a terminal and a log alike."""

    def __init__(self) -> None:
        self._shown_at = time.monotonic()

    def say(self, line: str) -> None:
        self._shown_at = time.monotonic()
        print(line, file=sys.stderr, flush=True)

    def tick(self, line: str) -> None:
        """Print the line, unless the last one is recent."""
        if time.monotonic() - self._shown_at >= _PROGRESS_SECONDS:
            self.say(line)
