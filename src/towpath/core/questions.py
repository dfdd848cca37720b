"""Which questions a run has asked, and which of them are still open.

A question from a nested flow is asked again by each task around it, and answers are recorded with
the run's own flow. So that flow's events (in a graph, those of its present step) tell all.
"""

from collections.abc import Iterable

from towpath.core.events import (
    AnswerRefused,
    Asked,
    Event,
    QuestionAnswered,
    QuestionWithdrawn,
    TaskAsked,
    TaskCompleted,
    TaskDropped,
)
from towpath.core.status import CANCELLED


class Questions:
    def __init__(self, events: Iterable[Event] = ()) -> None:
        self.answers: dict[str, QuestionAnswered] = {}
        self.refusals: dict[str, str] = {}
        self.withdrawn: set[str] = set()
        self.ever_asked: dict[str, Asked] = {}
        self._by_task: dict[tuple[str, int | None], list[Asked]] = {}
        for event in events:
            self.add(event)

    def add(self, event: Event) -> None:
        match event:
            case TaskAsked():
                self._by_task[event.name, event.item] = list(event.questions)
                self.ever_asked |= {asked[0]: asked for asked in event.questions}
            case TaskCompleted():
                self._by_task.pop((event.name, event.item), None)
            case TaskDropped() if event.status is CANCELLED and not event.collateral:
                self._by_task.pop((event.name, event.item), None)
            case QuestionAnswered():
                self.answers[event.id] = event
            case AnswerRefused():
                self.answers.pop(event.id, None)
                self.refusals[event.id] = event.reason
            case QuestionWithdrawn():
                self.withdrawn.add(event.id)

    def asked(self) -> dict[str, Asked]:
        """The latest questions of the tasks that have not finished, answered or not."""
        return {asked[0]: asked for each in self._by_task.values() for asked in each}

    def open(self) -> dict[str, Asked]:
        return {id: asked for id, asked in self.asked().items() if not self.is_closed(id)}

    def is_closed(self, id: str) -> bool:
        return id in self.answers or id in self.withdrawn
