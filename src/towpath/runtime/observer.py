"""Telling a run to metrics and spans. With neither turned on, a run has no observer."""

from __future__ import annotations

import sys
from functools import cache
from typing import TYPE_CHECKING, Any, cast

from towpath.core.errors import DamagedJournalError
from towpath.core.failure import Failure, FailureKind
from towpath.core.status import CANCELLED, COMPLETED, FAILED, WAITING
from towpath.core.superstep.commands import START
from towpath.core.task import without_items
from towpath.journal.log.output import SPAN
from towpath.runtime.tasks.attempt import Attempt
from towpath.runtime.tasks.outcome import Suspended, questions_of
from towpath.system.diagnostics import describe
from towpath.system.process import process

if TYPE_CHECKING:
    from towpath.runtime.context import FlowContext
    from towpath.telemetry.metrics import ProcessMetrics
    from towpath.telemetry.spans import Span


def observer_for(root: FlowContext) -> Observer | None:
    wants_spans = has_spans()
    if (process.metrics is None and not wants_spans) or root.machine.ended:
        return None
    return Observer(root, wants_spans)


def has_spans() -> bool:
    if "opentelemetry.trace" not in sys.modules:
        return False
    from towpath.telemetry import spans

    return spans.are_wanted()


def note_span(root: FlowContext) -> None:
    """Keep the present span's id with the run, for its next span to link to."""
    from towpath.telemetry.spans import present_id

    if root.recorder is not None and (id := present_id()) is not None:
        root.recorder.writer.add_output(root.run.id, SPAN, 1, "", 0, id, soon=False)


class Observer:
    """Of a run, from when this process takes it up until it ends, waits or is stopped."""

    def __init__(self, root: FlowContext, wants_spans: bool) -> None:
        self._root = root
        self.metrics: ProcessMetrics | None = process.metrics
        self.span: Span | None = root.context.run(self._begin_span) if wants_spans else None

    def watch(self, flow: FlowContext) -> None:
        flow.observer, flow.new_attempt = (
            self,
            _observed(cast("Any", flow.new_attempt)),
        )
        if self.span is not None and flow.parent is None:
            flow.context.run(self.span.enter)
            flow.context.run(note_span, flow)

    def settled(self, attempt: Attempt) -> None:
        status = attempt.task.status
        if self.metrics is not None and status not in (WAITING, CANCELLED) and _is_task(attempt):
            name = without_items(attempt.path)
            self.metrics.attempt_ended(
                name, attempt.seconds, status is not COMPLETED, status is FAILED
            )

    def end(self, error: BaseException | None) -> None:
        machine = self._root.machine
        if self.metrics is not None and machine.ended and error is None:
            self.metrics.run_ended(machine.plan.name, machine.status)
        if self.span is not None and error is None:
            self.span.end(machine.status, machine.failure)
        elif self.span is not None:
            self.span.end(
                "stopped", describe(error, None) if isinstance(error, Exception) else None
            )

    def _begin_span(self) -> Span:
        from towpath.telemetry.spans import Span

        root, recorder = self._root, self._root.recorder
        plan, id = root.machine.plan, root.run.id
        try:
            earlier = [] if recorder is None else recorder.reader.journal.output.read(id, SPAN)
        except DamagedJournalError:  # A link to an earlier span is no reason to stop the run.
            earlier = []
        thread = None if recorder is None else recorder.reader.thread
        facts = {
            "run.id": id,
            "thread.id": thread,
            "flow.name": plan.name,
            "flow.version": plan.version,
        }
        return Span(f"run {plan.name}", facts, (it.body for it in earlier))


class _Observed(Attempt):
    _span: Span | None = None

    def run(self) -> None:
        self._enter()
        try:
            super().run()
        finally:
            self._leave()

    async def arun(self) -> None:
        self._enter()
        try:
            await super().arun()
        finally:
            self._leave()

    def _enter(self) -> None:
        observer = self.flow.observer
        assert observer is not None
        if observer.metrics is not None and _is_task(self):
            observer.metrics.active.inc()
        is_undoing = self.flow.is_compensation and bool(self.task.node.alias)
        if observer.span is not None and (is_undoing or _is_task(self)):
            from towpath.telemetry.spans import Span

            name = f"closing {self.task.node.alias}" if is_undoing else without_items(self.path)
            facts = {"run.id": self.flow.run.id, "task.name": self.path}
            facts_of_attempt = {
                "task.attempt": self.task.attempt,
                "task.stand_in": self.task.node.role or None,
            }
            self._span = Span(name, facts | facts_of_attempt)
            self._span.enter()
            self.on_cancel(self._cut_span_short)  # Its thread may never return.

    def _leave(self) -> None:
        observer = self.flow.observer
        if observer is not None and observer.metrics is not None and _is_task(self):
            observer.metrics.active.dec()
        if self._span is None:
            return
        if (self.error is not None or self.has_asked) and questions_of(self) is not None:
            self._span.end(WAITING, None)
        elif isinstance(self.error, Exception):
            self._span.end(FAILED, describe(self.error, self.path))
        elif isinstance(self.error, Suspended):
            self._span.end("stopped", None)
        else:
            self._span.end(COMPLETED if self.error is None else CANCELLED, None)

    def _cut_span_short(self) -> None:
        assert self._span is not None
        if self.is_timed_out:
            self._span.end(FAILED, Failure(FailureKind.TIMEOUT, self.path, "NodeTimeoutError", ""))
        else:
            self._span.end(CANCELLED, None)


@cache
def _observed(kind: Any) -> type[Attempt]:
    return kind if issubclass(kind, _Observed) else type(kind.__name__, (_Observed, kind), {})


def _is_task(attempt: Attempt) -> bool:
    return attempt.task.node.name != START and not attempt.flow.is_compensation
