"""Turning Prometheus metrics on."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, Any

from towpath.engine.engine import Engine
from towpath.runtime.limits.breakers import breaker_states
from towpath.system.process import process

if TYPE_CHECKING:
    from towpath.telemetry.metrics import ProcessMetrics, QueueMetrics


def enable_metrics(engine: Engine | None = None, *, registry: Any = None) -> None:
    """Count this process's tasks and runs, in prometheus-client's default registry or in this one.

    With an engine, the registry also shows that engine's queue, in place of any other's.
    """
    counters = _process_metrics()
    from prometheus_client import REGISTRY

    registry = REGISTRY if registry is None else registry
    queues = process.queue_metrics
    with process.metrics_lock:
        process.metrics = counters
        if registry not in queues:
            registry.register(counters)
            queues[registry] = None
        if engine is not None:
            if queues[registry] is not None:
                registry.unregister(queues[registry])
            queues[registry] = queue_metrics(engine)
            registry.register(queues[registry])


def queue_metrics(engine: Engine) -> QueueMetrics:
    from towpath.telemetry.metrics import QueueMetrics

    return QueueMetrics(engine._leases.journal, lambda: (name for name, _ in engine._flows.ids()))


@cache
def _process_metrics() -> ProcessMetrics:
    from towpath.telemetry.metrics import ProcessMetrics

    return ProcessMetrics(breaker_states)
