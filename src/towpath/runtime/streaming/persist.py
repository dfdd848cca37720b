"""Keeping what a task says as it goes, for readers in other processes."""

from typing import Any

import ormsgpack

from towpath.core.errors import TowpathError
from towpath.journal.log.output import CHUNK
from towpath.runtime.tasks.attempt import Attempt

MOST_CHUNKS = 10_000
LARGEST_CHUNK = 65_536


def keep_output(attempt: Attempt, kind: str, most: int, body: bytes) -> None:
    """It goes with the run's next commit or, if that is not soon, with one of its own."""
    flow = attempt.flow
    writer = None if flow.run.recorder is None else flow.run.recorder.writer
    if writer is not None:
        task, number = attempt.path, attempt.task.attempt
        writer.add_output(flow.run.id, kind, most, task, number, body, soon=True)


def persist_chunk(attempt: Attempt, kind: str, chunk: Any) -> None:
    """A chunk that cannot be kept must not fail its task, so the reason stands in for it."""
    if (codec := attempt.flow.codec) is None:
        return
    try:
        data = codec.store(chunk, "the chunk").data
        problem = f"It has {len(data):,} bytes, and the limit is {LARGEST_CHUNK:,}."
    except TowpathError as error:
        data, problem = b"", str(error)
    if not 0 < len(data) <= LARGEST_CHUNK:
        data = codec.store({"left_out": problem}, "the chunk").data
    keep_output(attempt, CHUNK, MOST_CHUNKS, ormsgpack.packb((kind, data)))
