"""What it means when an attempt has ended with no result: a cancel, a pause, or a failure."""

from towpath.core.errors import Cancelled, GraphBubbleUp, GraphDrained, GraphInterrupt
from towpath.core.events import Asked
from towpath.runtime.tasks.attempt import Attempt
from towpath.system.diagnostics import describe
from towpath.system.scheduler import scheduler


class HandedBack(BaseException):
    """Stops a flow between two tasks, so that another worker can carry it on."""


def is_overtaken(attempt: Attempt) -> bool:
    """By a cancel, which its task may have seen before the driver did."""
    flow, error = attempt.flow, attempt.error
    machine = flow.machine
    if isinstance(error, HandedBack):  # Its flow goes on with the run's next owner.
        flow.hand_back()
        return True
    if flow.is_handing_back:
        machine.start_nothing_more()
    if not flow.must_cancel:
        return False
    machine.cancel()
    if attempt.task in machine.running and isinstance(error, Cancelled):
        machine.wound_down(attempt.task)
    if attempt.task in machine.running:
        return False
    if error is not None and not isinstance(error, Exception | Cancelled | GraphBubbleUp):
        from asyncio import CancelledError

        if not isinstance(error, CancelledError | BaseExceptionGroup):
            raise error
    return True


def questions_of(attempt: Attempt) -> list[Asked] | None:
    """None unless the attempt has paused."""
    error = attempt.error
    if isinstance(error, BaseExceptionGroup):
        error = error.split(GraphBubbleUp)[1]
    if isinstance(error, GraphInterrupt):
        # Of several calls that have asked side by side, only the one that stopped it is heard.
        known = {asked[0]: asked for each in attempt.asked or () for asked in each}
        keep, path = attempt.flow.desk.keep, attempt.path
        return [
            known.get(it.id) or (it.id, path, keep((it.value, it.response_schema, False), path))
            for it in error.args[0]
        ]
    is_caught = error is None or isinstance(error, GraphDrained)
    return list(attempt.asked[0]) if attempt.asked is not None and is_caught else None


def fail(attempt: Attempt) -> None:
    flow, error = attempt.flow, attempt.error
    if isinstance(error, BaseExceptionGroup):
        error = error.split(GraphInterrupt)[1]
    assert error is not None
    if isinstance(error, Cancelled) and not attempt.is_dropped:
        cause: BaseException = error
        error = RuntimeError("The task raised Cancelled, and nobody had cancelled it.")
        error.__cause__ = cause
    if not isinstance(error, Exception):
        error = _as_failure(error, attempt)
    nested = attempt.nested_failure
    failure = nested[1] if nested and nested[0] is error else describe(error, attempt.path)
    flow.machine.fail(
        attempt.task, error, failure, attempt.seconds, flow.now(), scheduler().random()
    )


def _as_failure(error: BaseException, attempt: Attempt) -> Exception:
    """Return what the attempt fails with, or raise the error if it is meant to stop the run."""
    from towpath.runtime.drivers.bridge import own_cancellation

    flow = attempt.flow
    failure = None if attempt.is_cancelled else own_cancellation(error, flow.loop)
    if failure is not None:
        return failure
    what = f"called sys.exit({error.code!r})" if isinstance(error, SystemExit) else ""
    if flow.options.is_unattended and not attempt.is_dropped:  # Nobody is there to hear of it.
        failure = RuntimeError(f"The task {what or f'raised {error!r}'}.")
        failure.__cause__ = error
        return failure
    if what and flow.parent is None:  # With code 0, the program would end without a word.
        import logging

        logging.getLogger("towpath").warning(
            "Task %r %s, which has stopped run %r before its end.",
            attempt.path,
            what,
            flow.run_id,
        )
    raise error  # Such as Ctrl-C: the task has not failed, the run is being stopped.
