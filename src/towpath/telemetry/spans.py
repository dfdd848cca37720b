"""OpenTelemetry spans. Imported only once the program has imported OpenTelemetry itself."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from opentelemetry import context, trace
from opentelemetry.trace import Link, SpanContext, StatusCode, TraceFlags

from towpath.core.failure import Failure


def are_wanted() -> bool:
    """Whether the program has set a tracer provider, and has not turned Towpath's spans off."""
    provider = trace.get_tracer_provider()
    if isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider):
        return False
    disabled = os.environ.get("OTEL_PYTHON_DISABLED_INSTRUMENTATIONS", "").split(",")
    return "towpath" not in map(str.strip, disabled)


class Span:
    """A child of the present span. `links` are what `present_id` gave, in any process."""

    def __init__(self, name: str, facts: Mapping[str, Any], links: Iterable[bytes] = ()) -> None:
        self._span = trace.get_tracer("towpath").start_span(
            name,
            attributes={f"towpath.{key}": it for key, it in facts.items() if it is not None},
            links=[Link(_context_from(id)) for id in links],
        )
        self._open = [self._span]

    def enter(self) -> None:
        """For the rest of the present context, which is a run's or an attempt's own."""
        context.attach(trace.set_span_in_context(self._span))

    def end(self, status: str, failure: Failure | None) -> None:
        """From any thread. Only the first call counts."""
        try:
            span = self._open.pop()
        except IndexError:
            return
        span.set_attribute("towpath.status", str(status))
        if failure is not None:
            span.set_status(StatusCode.ERROR, str(failure))
            span.set_attribute("error.type", failure.type)
            parts = {
                "type": failure.type,
                "message": failure.message,
                "stacktrace": failure.traceback,
            }
            span.add_event("exception", {f"exception.{key}": it for key, it in parts.items()})
        span.end()


def present_id() -> bytes | None:
    ids = trace.get_current_span().get_span_context()
    if not ids.is_valid:
        return None
    return ids.trace_id.to_bytes(16) + ids.span_id.to_bytes(8) + bytes([ids.trace_flags])


def _context_from(id: bytes) -> SpanContext:
    return SpanContext(int.from_bytes(id[:16]), int.from_bytes(id[16:24]), True, TraceFlags(id[24]))
