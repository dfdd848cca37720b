"""Submitting a request: recording it, and leaving its run for a worker."""

from towpath.common import shortcuts
from towpath.common.text import listing
from towpath.compat.config import storable_part
from towpath.core.errors import RunConflictError, ThreadBusyError
from towpath.core.status import ENDED
from towpath.journal.log.reader import ThreadReader
from towpath.journal.log.writer import ThreadWriter
from towpath.journal.protocols import QUEUE_PREFIX, REQUEST_PREFIX
from towpath.runtime.opening.requests import Start, start_in
from towpath.runtime.opening.run import HeldThread, RunTakenError, open_run, thread_is_busy
from towpath.runtime.opening.thread import ThreadSession
from towpath.system.diagnostics import warn
from towpath.system.scheduler import pauses, scheduler


def record_submission(session: ThreadSession) -> str:
    """Serve the request of a session whose policy only queues, and return the id of its run."""
    _warn_of_lost_config(session)
    try:
        return _record_on_thread(session)
    except ThreadBusyError:
        if session.policy.if_busy != "enqueue":
            raise
    finally:
        session.close(None)
    return _enqueue(session)


def _record_on_thread(session: ThreadSession) -> str:
    """Record the request on its own thread, or raise `ThreadBusyError`."""
    runs, thread, waits = session.leases.journal.runs, session.thread, pauses()
    session.arrive(lambda: None)
    # A thread that is named after a new random id is not worth a look before `open` takes its own.
    is_new = shortcuts.are_on and thread == session.details.id and not session.details.is_id_chosen
    if is_new and (flow := session.open()) is not None:
        return flow.run.id
    while (run := session.repeated_run()) is None:
        for latest in runs.find(thread=thread, limit=1) if session.begins_run else ():
            if latest.status not in ENDED and latest.id != session.details.id:
                raise thread_is_busy(latest)
        try:
            if (flow := session.open()) is not None:
                return flow.run.id
        except RunTakenError:  # Another process has just submitted the same.
            session.close(None)
            continue
        if session.begins_run and (queued := runs.queued_for(thread, 1)):
            raise thread_is_busy(queued[0])
        if session.begins_run and session.policy.if_busy == "enqueue":
            raise ThreadBusyError  # Somebody has its lease or waits for it, and so came first.
        scheduler().sleep(next(waits))
    return run.id


def _enqueue(session: ThreadSession) -> str:
    """Put the request at the end of its thread's queue. See `runtime/opening/queued_runs.py`."""
    journal, id, start = session.leases.journal, session.details.id, start_in(session.request)
    assert id is not None
    details = session.details._replace(line=QUEUE_PREFIX + session.thread)
    with session.leases.holding(REQUEST_PREFIX + id) as lease:
        if session.repeated_run() is None:
            reader = ThreadReader(journal, lease.thread)
            own = HeldThread(ThreadWriter(journal, lease), reader, session.codec)
            try:
                open_run(
                    own, session.plan, session.options, start or Start({}), session.policy, details
                )
            except RunConflictError:
                if session.repeated_run() is None:
                    raise
    return id


def _warn_of_lost_config(session: ThreadSession) -> None:
    config = session.options.config
    kept = {"thread_id", *storable_part(config).get("configurable", ())}
    if lost := config["configurable"].keys() - kept:
        warn(
            f"A queued run keeps only text, numbers and booleans of its config, "
            f"so not {listing(sorted(lost))}."
        )
