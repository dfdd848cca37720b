"""What a run's tasks have said as they went: log lines, tokens and custom chunks."""

from datetime import datetime
from typing import Any, NamedTuple

import ormsgpack

from towpath.engine.records import LogLine
from towpath.journal.codec.decoding import decode_leniently
from towpath.journal.log.output import CHUNK, LOG
from towpath.journal.protocols import Journal
from towpath.system.clock import moment


class Chunk(NamedTuple):
    number: int
    seq: int  # The event that it came after.
    at: datetime
    task: str
    attempt: int
    kind: str  # "token" or "custom".
    data: Any


def logs_of(journal: Journal, run_id: str) -> list[LogLine]:
    lines = []
    for number, seq, at, task, attempt, body in journal.output.read(run_id, LOG):
        text = dict(zip(("level", "logger", "message"), ormsgpack.unpackb(body), strict=True))
        lines.append(
            LogLine(number=number, at=moment(at), task=task, attempt=attempt, _seq=seq, **text)
        )
    return lines


def chunks_of(journal: Journal, run_id: str, after: int = 0) -> list[Chunk]:
    chunks = []
    for number, seq, at, task, attempt, body in journal.output.read(run_id, CHUNK, after):
        kind, data = ormsgpack.unpackb(body)
        chunks.append(Chunk(number, seq, moment(at), task, attempt, kind, decode_leniently(data)))
    return chunks
