"""A person's answer. It only records, so it needs none of the user's code."""

import os
from collections.abc import Iterator
from typing import Any

from towpath.common.text import did_you_mean, listing
from towpath.core.errors import (
    AlreadyAnswered,
    InvalidInputError,
    QuestionExpired,
    RunConflictError,
    UnknownInterruptError,
)
from towpath.core.events import Event, QuestionAnswered, QuestionLapsed, RunQueued
from towpath.core.inputs.json_schema import misfits
from towpath.core.names import check_by
from towpath.core.policies.limits import DEFAULT_LIMITS
from towpath.core.state.questions import Questions
from towpath.core.status import RunStatus
from towpath.engine.read.reader import RunReader, public_question
from towpath.engine.records import Question
from towpath.journal.codec.encoding import Codec
from towpath.journal.leases import LeaseManager
from towpath.journal.log.writer import ThreadWriter
from towpath.journal.protocols import ROOT, Journal, Lease
from towpath.runtime.interrupts.answers import as_message
from towpath.runtime.opening.session import present_caller
from towpath.system.clock import moment, pauses
from towpath.system.scheduler import scheduler


def record_answer(
    leases: LeaseManager, run: RunReader, value: Any, wanted: str | None, by: str | None
) -> None:
    """If another process has the run, the answer is posted to it, and this waits for its word."""
    journal, waits = leases.journal, pauses()
    # A cancel queues a run that waits, so one that waits again has a question of its cleaning up.
    if run.row.status is RunStatus.QUEUED and _is_cancelled(run):
        raise RunConflictError(
            f"Run {run.id!r} has been cancelled. Resume it, so that it cleans up."
        )
    with run.cache.questions(run.row) as questions:
        question = public_question(_choose(run, questions, wanted), questions)
        has_type = questions.ever_asked[question.id].content().is_checked_by_task
    if question.deadline is not None and moment(journal.now()) >= question.deadline:
        raise _too_late(run)
    _check_shape(value, question, has_type)
    by = check_by(by)
    stored = Codec(DEFAULT_LIMITS, portable=journal.is_durable).store(value, "the answer")
    receipt, is_posted = os.urandom(8).hex(), False
    answer = QuestionAnswered(question.id, stored, by, receipt)
    try:
        while (lease := leases.acquire(run.thread, present_caller())) is None:
            if not is_posted:
                journal.inbox.send(run.thread, receipt, as_message(answer))
                is_posted = True
                leases.notify_owner(run.thread)
            scheduler().sleep(next(waits))
            if _is_recorded(run, answer):
                return
        try:
            if not _is_recorded(run, answer):
                _record(journal, lease, run.id, answer)
        finally:
            leases.release(lease)
    finally:
        if is_posted:
            journal.inbox.delete(receipt)


def _is_cancelled(run: RunReader) -> bool:
    with run.cache.effect_state(run.row) as effect_state:
        return effect_state.cancellation is not None


def _record(journal: Journal, lease: Lease, run_id: str, answer: QuestionAnswered) -> None:
    writer = ThreadWriter(journal, lease)
    writer.run = run = journal.runs.find(id=run_id)[0]
    events: list[Event] = [answer, RunQueued()] if run.status is RunStatus.WAITING else [answer]
    writer.stage(ROOT, events)
    writer.commit()


def _is_recorded(run: RunReader, answer: QuestionAnswered) -> bool:
    """False while the question is still open. It raises if it has closed in any other way."""
    run = run.reread()
    with run.cache.questions(run.row) as questions:
        is_open = questions.is_open(answer.id)
        may_have_come = not is_open or answer.id in questions.refusals
    if may_have_come and any(
        getattr(it, "receipt", None) == answer.receipt for it in _closings(run)
    ):
        return True
    if not is_open:
        raise _closed(run, answer.id)
    return False


def _choose(run: RunReader, questions: Questions, wanted: str | None) -> str:
    matching = [*questions.open()] if wanted is None else questions.open_ones_called(wanted)
    if len(matching) == 1:
        return matching[0]
    open = {id: task for id, task, _ in questions.open().values()}
    choices = listing(f"{id} ({open[id]})" for id in matching or open)
    if matching:
        raise InvalidInputError(f"Run {run.id!r} has several open questions. Name one: {choices}.")
    if wanted is None or wanted in (it.id for it in _closings(run)):
        raise _closed(run, wanted)
    close = did_you_mean(wanted, [*open, *open.values()])
    others = f" Its open ones are {choices}." if open else ""
    raise UnknownInterruptError(f"Run {run.id!r} has no open question {wanted!r}.{close or others}")


def _closed(run: RunReader, id: str | None) -> RunConflictError:
    for answer in _closings(run):
        if id in (None, answer.id):
            if isinstance(answer, QuestionLapsed):
                return _too_late(run)
            who = "" if answer.by is None else f" by {answer.by}"
            return AlreadyAnswered(
                f"The question of run {run.id!r} has been answered{who}. Only one answer counts."
            )
    is_held = run.row.status is RunStatus.WAITING and run.row.wake_at is None
    fix = " It stands at a breakpoint: resume it." if is_held else ""
    return RunConflictError(f"Run {run.id!r} is {run.row.status}, and has no open question.{fix}")


def _too_late(run: RunReader) -> QuestionExpired:
    return QuestionExpired(
        f"The question of run {run.id!r} is past its deadline. The answer is not used."
    )


def _closings(run: RunReader) -> Iterator[QuestionAnswered | QuestionLapsed]:
    """Newest first."""
    events = (it.event for it in run.log.backwards(ROOT, *run.log.span_of(run.row)))
    return (event for event in events if isinstance(event, QuestionAnswered | QuestionLapsed))


def _check_shape(value: Any, question: Question, has_type: bool) -> None:
    """If the task has a type for it, it checks the rest when it is resumed."""
    for problem in misfits(value, question.response_schema, "it", has_type):
        raise InvalidInputError(
            f"{value!r:.80} does not answer the question of {question.task!r}: {problem}. "
            "The question is still open."
        )
