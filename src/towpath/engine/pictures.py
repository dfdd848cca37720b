"""What a picture of a run needs, read from the journal without its flow."""

import re
from typing import Any

from towpath.core.events import RunStarted
from towpath.core.status import TaskStatus
from towpath.engine.run import Run

_S = TaskStatus
_MOST_TELLING_FIRST = (_S.FAILED, _S.ABORTED, _S.WAITING, _S.RUNNING, _S.PENDING, _S.COMPLETED)
_ITEM = re.compile(r"\[\d+\](?=/|$)")


def outline_of(run: Run) -> dict[str, Any]:
    """Its flow's, with those of the nested flows that have begun."""
    outlines: dict[str, dict[str, Any]] = {}
    for _, entry, event in run._reader.forwards(None, *run._reader.span_of(run._row())):
        if isinstance(event, RunStarted) and "|@" not in entry.scope:
            path = _ITEM.sub("", event.path)
            outer, _, name = path.rpartition("/")
            if path not in outlines and (not path or outer in outlines):
                outlines[path] = event.shape.load() | {"nested": {}}
                if path:
                    outlines[outer]["nested"][name] = outlines[path]
    return outlines[""]


def statuses_of(run: Run) -> dict[str, str]:
    """By path. A node shows its latest step, by the most telling of its tasks' statuses."""
    turns: dict[str, tuple[int | None, set[TaskStatus]]] = {}
    for task in run.tasks:
        path = _ITEM.sub("", task.name)
        if path not in turns or turns[path][0] != task.step:
            turns[path] = (task.step, set())
        is_cause = task.status is TaskStatus.ABORTED and task.error is not None
        turns[path][1].add(TaskStatus.FAILED if is_cause else task.status)
    return {
        path: next((it for it in _MOST_TELLING_FIRST if it in statuses), min(statuses)).value
        for path, (_, statuses) in turns.items()
    }
