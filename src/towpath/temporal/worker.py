"""A worker whose runs come through Temporal.

Every worker looks in the journal for runs that are due, as a local one does, and signals their
threads' workflows. So a program that submits, answers or cancels needs only the database, and a
signal that is lost, even with all of Temporal's state, is sent again.

Temporal then gives each segment to one worker as an activity, and to another if its heartbeats
stop. An attempt only ever takes a lease that has run out. So a worker that thaws cannot evict the
live one, and the journal refuses its writes.
A run's failure is in the journal, and is no failure of the activity.
"""

import asyncio
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from hashlib import blake2b

from temporalio import activity
from temporalio import worker as sdk
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client, TLSConfig
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.service import RPCError

from towpath.core.errors import InvalidInputError
from towpath.engine.engine import Engine
from towpath.engine.worker import Worker, log
from towpath.journal.base import FlowId, RunRow
from towpath.journal.reader import ThreadReader
from towpath.temporal.workflow import ACTIVITY, WAKE, WORKFLOW, ThreadWorkflow, Wake

_MOST_SIGNALLED = 1000
_SIGNAL_AGAIN_SECONDS = 30.0
_SIGNALS_AT_ONCE = 16
_LONGEST_NAME = 200
_MOST_WAITS = 5


@dataclass(frozen=True)
class Cluster:
    address: str
    namespace: str
    task_queue: str
    tls: TLSConfig | bool
    api_key: str | None
    heartbeat: float


class TemporalWorker(Worker):
    _failure: InvalidInputError | None = None

    def __init__(self, engine: Engine, max_runs: int, grace: float, cluster: Cluster) -> None:
        super().__init__(engine, max_runs, grace, threading.Event())
        self._cluster = cluster
        self._signalled: dict[str, tuple[RunRow, float]] = {}
        self._signalling = asyncio.Semaphore(_SIGNALS_AT_ONCE)
        self._has_ended = asyncio.Event()
        self._warned_at = -_SIGNAL_AGAIN_SECONDS

    def work(self, until_idle: bool) -> None:
        with self._connected():
            super().work(until_idle)

    @contextmanager
    def _connected(self) -> Iterator[None]:
        """Temporal's side has its own loop and thread, so no task can hold up a heartbeat."""
        ready = Future[None]()
        thread = threading.Thread(
            target=lambda: asyncio.run(self._serve(ready)), name="towpath-temporal", daemon=True
        )
        thread.start()
        ready.result()
        try:
            yield
        finally:
            if thread.is_alive():
                self._loop.call_soon_threadsafe(self._has_ended.set)
            thread.join(5)
        if self._failure is not None:
            raise self._failure

    async def _serve(self, ready: Future[None]) -> None:
        cluster, self._loop = self._cluster, asyncio.get_running_loop()
        try:
            self._client = await Client.connect(
                cluster.address,
                namespace=cluster.namespace,
                tls=cluster.tls,
                api_key=cluster.api_key,
            )
            request = DescribeNamespaceRequest(namespace=cluster.namespace)
            await self._client.workflow_service.describe_namespace(request)
            pollers = self._pollers()
            polling = asyncio.gather(*(poller.run() for poller in pollers))
            ready.set_result(None)
            polling.add_done_callback(lambda _: self._has_ended.set())
            await self._has_ended.wait()
            if not polling.done():
                await asyncio.gather(*(poller.shutdown() for poller in pollers))
            await polling
        except Exception as error:
            self._failure = InvalidInputError(
                f"Cannot work with Temporal at {cluster.address}: {error}. Check the address, "
                "--namespace, the TLS options and $TEMPORAL_API_KEY."
            )
            self._stop.set()
            if not ready.done():
                ready.set_exception(self._failure)

    def _pollers(self) -> list[sdk.Worker]:
        beat = timedelta(seconds=self._cluster.heartbeat / 3)
        # With no cache there is no sticky queue, on which a dead worker would hold a workflow up.
        workflows = sdk.Worker(
            self._client,
            task_queue=self._cluster.task_queue,
            workflows=[ThreadWorkflow],
            workflow_runner=sdk.UnsandboxedWorkflowRunner(),
            max_cached_workflows=0,
        )
        segments = (
            sdk.Worker(
                self._client,
                task_queue=self._queue_of(flow),
                activities=[self._segment],
                max_concurrent_activities=self._max_runs,
                max_heartbeat_throttle_interval=beat,
                # Each open poll of a frozen worker swallows an attempt, until that times out.
                activity_task_poller_behavior=sdk.PollerBehaviorSimpleMaximum(1),
            )
            for flow in self._engine._flows.ids()
        )
        return [workflows, *segments]

    def _queue_of(self, flow: FlowId) -> str:
        return self._name("@".join(filter(None, flow)))

    def _name(self, text: str) -> str:
        if len(text.encode()) > _LONGEST_NAME:
            text = blake2b(text.encode(), digest_size=16).hexdigest()
        return f"{self._cluster.task_queue}/{text}"

    def _room(self) -> int:
        return _MOST_SIGNALLED

    def _must_wait(self, run: RunRow) -> bool:
        seen, at = self._signalled.get(run.id, (None, 0.0))
        return super()._must_wait(run) or (seen == run and time.monotonic() < at)

    def _offer(self, runs: list[RunRow]) -> None:
        now = time.monotonic()
        for id in [id for id, (_, at) in self._signalled.copy().items() if at <= now]:
            self._signalled.pop(id, None)
        for run in runs:
            self._signalled[run.id] = (run, now + _SIGNAL_AGAIN_SECONDS)
            version = run.version
            if version is None:
                version = ThreadReader(self._journal, run.thread).start_of(run).version or ""
            wake = Wake(run.id, self._queue_of((run.flow, version)), self._cluster.heartbeat)
            with suppress(RuntimeError):  # Its loop has closed, and `_failure` says why.
                asyncio.run_coroutine_threadsafe(self._signal(run, wake), self._loop)

    async def _signal(self, run: RunRow, wake: Wake) -> None:
        try:
            async with self._signalling:
                await self._client.start_workflow(
                    WORKFLOW,
                    wake,
                    # By its queue too, so that one which waits for a version holds up no other.
                    id=self._name(f"{wake.task_queue.partition('/')[2]}/{run.thread}"),
                    task_queue=self._cluster.task_queue,
                    task_timeout=timedelta(seconds=max(wake.heartbeat, 1)),
                    start_signal=WAKE,
                    start_signal_args=[wake],
                    rpc_timeout=timedelta(seconds=5),
                )
        except RPCError as error:
            self._signalled[run.id] = (run, time.monotonic() + 1)
            if time.monotonic() > self._warned_at + _SIGNAL_AGAIN_SECONDS:
                self._warned_at = time.monotonic()
                log.warning("Temporal has not taken run %s, and is asked again: %s", run.id, error)

    @activity.defn(name=ACTIVITY)
    async def _segment(self, run_id: str) -> None:
        """If Temporal cancels it, the run goes on: only its lease says whose it is."""
        beating = asyncio.create_task(self._beat())
        try:
            if not await asyncio.to_thread(self._journal.runs, id=run_id):
                log.warning(
                    "Run %s is not in this journal. Give each journal its own --task-queue.", run_id
                )
            await self._see_to(run_id)
        except asyncio.CancelledError:
            raise _for_another_worker() from None
        finally:
            beating.cancel()

    async def _see_to(self, run_id: str) -> None:
        """A task of a lost run keeps its place here until it returns, unknown to Temporal."""
        waits = 0
        while (run := await asyncio.to_thread(self._unsettled, run_id)) is not None:
            is_refused = run_id in self._refused and super()._must_wait(run)
            if self.is_stopping or is_refused or waits >= _MOST_WAITS:
                raise _for_another_worker()
            is_full = len(self._active) >= self._max_runs
            if super()._must_wait(run) or is_full or not self._can_take(run):
                waits += 1
                await asyncio.sleep(0.1)
                continue
            waits, done = 0, Future[None]()
            done.set_running_or_notify_cancel()
            self._take(run, partial(done.set_result, None))
            await asyncio.wrap_future(done)

    def _unsettled(self, run_id: str) -> RunRow | None:
        now = self._journal.clock._timestamp()
        due = [run for run in self._journal.runs(id=run_id) if run.is_due(now)]
        return next(iter(self._quarantine.in_order(due)), None)  # Which reads its crashes here.

    async def _beat(self) -> None:
        while True:
            activity.heartbeat()
            await asyncio.sleep(self._cluster.heartbeat / 6)


def _for_another_worker() -> ApplicationError:
    """Being benign, it is logged with no traceback."""
    category = ApplicationErrorCategory.BENIGN
    return ApplicationError("Another worker must take this run.", category=category)
