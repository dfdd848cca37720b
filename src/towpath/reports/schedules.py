"""A schedule as a reader is shown it."""

from typing import Any

from towpath.engine.releases import Release, release_of
from towpath.engine.schedules.handle import ScheduleHandle
from towpath.journal.presence import workers_of


def schedule_facts(handle: ScheduleHandle) -> dict[str, Any]:
    stored = handle._stored()
    release = release_of(handle._journal, stored.flow) or Release(stored.version)
    served = {flow for worker in workers_of(handle._journal) for flow in worker.flows}
    lacking = [
        it
        for it in (release.stable, release.canary)
        if it is not None and (stored.flow, it) not in served
    ]
    fields = ("name", "flow", "when", "tz", "catch_up", "overlap", "last_run", "problem")
    return {field: getattr(stored, field) for field in fields} | {
        "paused": stored.is_paused,
        "paused_by": stored.paused_by if stored.is_paused else None,
        "resumed_by": None if stored.is_paused else stored.paused_by,
        "next": handle.next_times(),
        "no_worker": bool(lacking),
        "unserved_versions": [version for version in lacking if version],
    }
