"""`Command(resume=...)`: which question each answer is for."""

import math
import re
from typing import Any

from towpath.common.text import listing
from towpath.core.errors import AlreadyAnswered, UnknownInterruptError
from towpath.core.events import QuestionAnswered
from towpath.core.state.questions import Questions
from towpath.core.values import Stored
from towpath.journal.codec.encoding import Codec
from towpath.journal.leases import is_live
from towpath.journal.log.reader import ThreadReader
from towpath.journal.protocols import ROOT, RunRow
from towpath.journal.state.history import present_events
from towpath.runtime.interrupts.answers import Answers, expired
from towpath.system.diagnostics import warn

_ID = re.compile("[0-9a-f]{32}")


class Reply:
    """A bare answer is for the question that was open when the call was made, and for no other."""

    def __init__(self, resume: Any, codec: Codec) -> None:
        is_map = isinstance(resume, dict) and all(_ID.fullmatch(str(key)) for key in resume)
        answers = resume if is_map else {None: resume}
        self._answers: dict[str | None, Stored] = {
            id: codec.store(value, "the answer") for id, value in answers.items()
        }
        self._has_looked = False

    def look(self, reader: ThreadReader) -> None:
        """Called before the thread is taken, since another answer may get there first."""
        if self._has_looked or None not in self._answers:
            return
        self._has_looked = True
        for run in reader.journal.runs.find(thread=reader.thread, limit=1):
            open = Questions(present_events(reader, run.first_seq)).open()
            if len(open) == 1:
                self._answers = {next(iter(open)): self._answers[None]}
            elif not open and run.status == "running" and _is_being_answered(reader, run):
                raise AlreadyAnswered(
                    f"Thread {reader.thread!r} has had its answer, and is going on with it."
                )

    def hand_in(
        self, answers: Answers, asked: Questions, reader: ThreadReader, is_fork: bool
    ) -> None:
        """`asked` is of the step that it answers. A fork of that step asks under new ids."""
        open, known, now = asked.open(), asked.ever_asked, reader.journal.clock._timestamp()
        if None in self._answers and len(open) > 1:
            raise RuntimeError(
                "When there are multiple pending interrupts, you must specify the interrupt id "
                f"when resuming: Command(resume={{id: answer}}). The ids are {listing(open)}."
            )
        if open and not self._answers:
            warn(
                "Command(resume={}) is an empty map of ids to answers, so it answers nothing. To "
                f"give {{}} as the answer, pass Command(resume={{{next(iter(open))!r}: {{}}}})."
            )
        for id, value in self._answers.items():
            if id is None and not is_fork:
                id = _addressee(asked)
            if id is None:
                answers.answer_ahead(None, value)
            elif id in known and (is_fork or id in asked.withdrawn):
                for earlier in asked.answers_before(id, only_withdrawn=not is_fork):
                    answers.answer_ahead(known[id].task, earlier)
                answers.answer_ahead(known[id].task, value)
            elif id in open and (open[id].content().deadline or math.inf) <= now:
                raise expired(open[id])
            elif id in open:
                answers.record(QuestionAnswered(id, value))
            elif not self._repeats(id, value, asked):
                raise _closed(id, open, reader)

    def _repeats(self, id: str, value: Stored, asked: Questions) -> bool:
        """A program may send an answer again with each that it adds to a map."""
        earlier = asked.answers.get(id)
        is_same = earlier is not None and earlier.value.data == value.data
        return is_same and (len(self._answers) > 1 or None in self._answers)


def _addressee(asked: Questions) -> str | None:
    """Of a bare answer: the open question, else one that was, so that none is answered unseen."""
    standing = asked.asked()
    unanswered = [id for id in standing if id not in asked.answers]
    return next(iter([*asked.open(), *unanswered, *standing]), None)


def _is_being_answered(reader: ThreadReader, run: RunRow) -> bool:
    holder = reader.journal.leases.ownership(reader.thread)
    if holder is None or not is_live(holder):
        return False
    events = (recorded.event for recorded in reader.backwards(ROOT, run.first_seq))
    return any(type(event) is QuestionAnswered for event in events)


def _closed(id: str, open: dict[str, Any], reader: ThreadReader) -> Exception:
    events = (recorded.event for recorded in reader.backwards(ROOT))
    if any(type(event) is QuestionAnswered and event.id == id for event in events):
        return AlreadyAnswered(
            f"Question {id!r} has been answered, and only one answer counts. To go on with that "
            "one, pass None as the input."
        )
    fix = f"The open ones are {listing(open)}." if open else "It has no open question."
    return UnknownInterruptError(f"Thread {reader.thread!r} has no question {id!r}. {fix}")
