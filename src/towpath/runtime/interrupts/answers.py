"""A run's answers, shared by all the flows in it."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import ormsgpack

from towpath.core.errors import QuestionExpired
from towpath.core.events import (
    AnswerRefused,
    Asked,
    QuestionAnswered,
    QuestionContent,
    QuestionEvent,
    QuestionLapsed,
)
from towpath.core.state.questions import Interrupt, Questions
from towpath.core.task import TaskState
from towpath.core.values import Stored
from towpath.journal.codec.decoding import decode_exactly
from towpath.journal.protocols import ROOT
from towpath.runtime.recording import Recorder
from towpath.system.clock import moment


class Answers:
    def __init__(self, recorder: Recorder | None, present_step: Callable[[], int]) -> None:
        self.questions = Questions()
        self.refused: Exception | None = None
        self.unread: set[str] = set()  # Answered by mail, and not yet given to their tasks.
        self._askers: dict[str, TaskState] = {}  # The run's own tasks, by their questions' ids.
        self._recorder = recorder
        self._present_step = present_step
        self._lock = threading.Lock()
        self._unasked: dict[str | None, deque[Stored]] = {}
        self._unasked_step = 0

    def keep(self, content: QuestionContent, what: str) -> Any:
        """Return the row of a question's content, encoded if there is a journal."""
        row = content.as_row()
        return row if self._recorder is None else self._recorder.codec.store(row, what)

    def answer_to(self, id: str, task: str) -> Stored | None:
        with self._lock:
            ahead = self._unasked.get(task) or self._unasked.get(None)
            if (
                ahead
                and id not in self.questions.answers
                and self._unasked_step == self._present_step()
            ):
                self.record(QuestionAnswered(id, ahead.popleft()))
            self.unread.discard(id)
            answer = self.questions.answers.get(id)
            return None if answer is None else answer.value

    def take_over(self, earlier: Answers) -> None:
        self.questions, self.unread = earlier.questions, earlier.unread
        self._askers = earlier._askers

    def note_answers(self, answers: Iterable[QuestionAnswered]) -> None:
        """Take in answers that the journal already has, for tasks that have yet to read them."""
        for answer in answers:
            self.questions.add(answer)
            self.unread.add(answer.id)

    def note_asker(self, task: TaskState) -> None:
        """Remember that this task of the run's own flow waits for answers to its questions."""
        self._askers.update((asked.id, task) for asked in task.questions)

    def answered_tasks(self) -> list[TaskState]:
        """Return the tasks whose last questions have an answer that they have not yet read."""
        with self._lock:
            unread = self.unread.copy()
        askers = dict.fromkeys(self._askers[id] for id in sorted(unread) if id in self._askers)
        return [task for task in askers if any(asked.id in unread for asked in task.questions)]

    def answer_ahead(self, task: str | None, value: Stored) -> None:
        """For the next question that this task, or else any, asks in the present step."""
        self._unasked.setdefault(task, deque()).append(value)
        self._unasked_step = self._present_step()

    def lapses(self, id: str) -> bool:
        """Its deadline has passed, so close it. False if an answer has just got in first."""
        with self._lock:
            if id not in self.questions.answers and id not in self.questions.lapsed:
                if self._recorder is None:
                    return True
                self.record(QuestionLapsed(id))
            return id not in self.questions.answers

    def refuse(self, id: str, error: Exception, reason: str) -> None:
        self.refused = self.refused or error
        self.record(AnswerRefused(id, reason))

    def record(self, event: QuestionEvent) -> None:
        """It goes out with the run's next commit."""
        assert self._recorder is not None
        self.questions.add(event)
        self._recorder.writer.stage(ROOT, [event])

    def read_answer(self, receipt: str, message: bytes) -> None:
        id, value, by = ormsgpack.unpackb(message)
        with self._lock:
            if id in self.questions.ever_asked and not self.questions.is_closed(id):
                self.unread.add(id)
                self.record(QuestionAnswered(id, Stored(value, decode_exactly), by, receipt))


def as_message(answer: QuestionAnswered) -> bytes:
    return ormsgpack.packb((answer.id, answer.value.data, answer.by))


def as_interrupts(questions: Iterable[Asked]) -> tuple[Interrupt, ...]:
    contents = ((asked.id, asked.content()) for asked in questions)
    return tuple(Interrupt(it.value, id, it.schema) for id, it in contents)


def expired(asked: Asked) -> QuestionExpired:
    at = moment(asked.content().deadline or 0).isoformat(" ", "seconds")
    return QuestionExpired(
        f"The question of task {asked.task!r} had no answer by its deadline, {at}."
    )
