"""A Kitaru worker that claims only tasks that can start, and keeps them through a server outage."""

import asyncio
import os
import socket
import uuid
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self

from kitaru.api_models.v1.filter import FilterCondition, FilterOp
from kitaru.api_models.v1.task import REQUIRES_CREDENTIALS_LABEL, TaskClaimRequest, TaskKind, TaskResponse, TaskWithSpec
from kitaru.api_models.v1.worker import (
    LabelSelector,
    WorkerClaim,
    WorkerCreateRequest,
    WorkerHeartbeatRequest,
    WorkerListParams,
    WorkerResponse,
    WorkerRuntime,
    WorkerScope,
)
from kitaru.client import KitaruAPIClient, RenewingTokenAuth
from kitaru.worker import WorkerConfig
from pydantic import ValidationError
lazy from kitaru.worker.worker import default_worker_name, detect_runtime

from kitaru_jev.concurrency import wait_for_first
from kitaru_jev.errors import InputError
from kitaru_jev.runs.registration import PROVIDER
from kitaru_jev.runs.worker.executor import TaskExecutor, check_kitaru_compatibility, logger
from kitaru_jev.storage.server.client import PAGE_SIZE
from kitaru_jev.storage.server.retry import CLEANUP_TIMEOUT_SECONDS, KITARU_ERRORS

# Kitaru's default of 2 s would be a third of a job's duration here.
_POLL_INTERVAL_SECONDS = 0.25
_MAX_CLAIM_SIZE = 100


class ShutdownSignal:
    """Call `send` from a signal handler or any thread: once to drain the worker, twice to cancel its tasks."""

    def __init__(self) -> None:
        self._signals = Future[None](), Future[None]()
        self._unsent = iter(self._signals)

    def send(self) -> None:
        if signal := next(self._unsent, None):
            signal.set_result(None)

    async def wait_for_count(self, count: int) -> None:
        await asyncio.shield(asyncio.wrap_future(self._signals[count - 1]))


async def serve_queue(client: KitaruAPIClient, config: WorkerConfig, shutdown: ShutdownSignal) -> None:
    """Serve Kitaru's task queue until `shutdown`."""
    check_kitaru_compatibility()
    if not has_api_key():
        logger.info("TYPESAFE_API_KEY is not set, so only tasks that have a connection are claimed.")
    if config.id:
        identity = WorkerIdentity(client, await client.workers.get(config.id))
    else:
        name, scope = config.name or default_worker_name(), build_worker_scope()
        identity = await WorkerIdentity.register(client, name, scope, config.metadata, detect_runtime())
    worker = ResidentWorker(identity, TaskExecutor(config))
    logger.info("Worker %s (%s) is ready.", worker.record.name, worker.record.id)
    async with worker.keep_tasks_alive():
        await wait_for_first(_poll_queue(client, worker, config), shutdown.wait_for_count(1), timeout=config.timeout)
        logger.info("Draining %d task(s).", worker.task_count)
        await wait_for_first(worker.drain_tasks(), shutdown.wait_for_count(2), timeout=config.drain_timeout)


def has_api_key() -> bool:
    return bool(os.environ.get("TYPESAFE_API_KEY", "").strip())


def load_worker_config(**settings: Any) -> WorkerConfig:
    """Return `settings`, with the remaining values from the KITARU_WORKER_* variables."""
    if "KITARU_WORKER_POLL_INTERVAL" not in os.environ:
        settings.setdefault("poll_interval", _POLL_INTERVAL_SECONDS)
    try:
        return WorkerConfig(**settings)
    except ValidationError as error:
        issue = error.errors()[0]
        raise InputError(f"KITARU_WORKER_{'__'.join(map(str, issue['loc'])).upper() or '*'}: {issue['msg']}.") from None


def build_worker_scope(job_id: uuid.UUID | None = None) -> WorkerScope:
    """Select TypeSafe evaluator tasks only, and those without a connection only if this process has a key."""
    selectors = [
        LabelSelector(key="kitaru/provider", values=[PROVIDER], required=True),
        LabelSelector(key=REQUIRES_CREDENTIALS_LABEL, values=[PROVIDER] if has_api_key() else []),
    ]
    return WorkerScope(claims=[WorkerClaim(kind=TaskKind.EVALUATOR)], selectors=selectors, job_id=job_id)


@dataclass
class WorkerIdentity:
    """A worker's record in Kitaru, and the token provider for `RenewingTokenAuth`."""

    owner: KitaruAPIClient
    record: WorkerResponse
    token: str | None = None

    @classmethod
    async def register(
        cls,
        owner: KitaruAPIClient,
        name: str,
        scope: WorkerScope,
        metadata: dict[str, str] | None = None,
        runtime: WorkerRuntime | None = None,
    ) -> Self:
        runtime = runtime or WorkerRuntime(platform="kitaru-jev run", hostname=socket.gethostname())
        request = WorkerCreateRequest(name=name, scope=scope, runtime=runtime, metadata=metadata or {})
        response = await owner.workers.create(request)
        return cls(owner, response.worker, response.token.get_secret_value())

    def create_client(self) -> KitaruAPIClient:
        # A pre-registered worker may be started with its token, which cannot be renewed.
        if self.token is None and os.environ.get("KITARU_API_TOKEN"):
            return self.owner
        return self.owner.with_auth(RenewingTokenAuth(self))

    def get_cached_token(self) -> str | None:
        return self.token

    async def fetch_token(self) -> str:
        self.token = (await self.owner.workers.renew_token(self.record.id)).token.get_secret_value()
        return self.token

    async def close(self) -> None:
        """Required by `RenewingTokenAuth`; there is nothing to release."""


def iter_workers_by_prefix(client: KitaruAPIClient, name_prefix: str) -> AsyncIterator[WorkerResponse]:
    """Yield the workers whose name starts with `name_prefix`, including stale workers."""
    condition = FilterCondition(field="name", op=FilterOp.STARTSWITH, value=name_prefix)
    return client.workers.iter(WorkerListParams(filter=condition, include_stale=True, size=PAGE_SIZE))


class ResidentWorker:
    def __init__(
        self,
        identity: WorkerIdentity,
        executor: TaskExecutor,
        on_task_end: Callable[[TaskResponse], None] = lambda task: None,
    ) -> None:
        self.record, self._client = identity.record, identity.create_client()
        self._executor, self._on_task_end = executor, on_task_end
        # Keyed by id and attempt, since a task that Kitaru requeued during an outage can be claimed while it runs.
        self._cancel_events: dict[tuple[uuid.UUID, int], asyncio.Event] = {}
        self._background_tasks: set[asyncio.Task[Any]] = set()
        self._is_canceled = False

    @property
    def task_count(self) -> int:
        return len(self._cancel_events)

    @asynccontextmanager
    async def keep_tasks_alive(self) -> AsyncIterator[None]:
        """Send heartbeats during the block, and cancel the tasks that remain at its end."""
        heartbeats = asyncio.create_task(self._send_heartbeats())
        try:
            yield
        finally:
            heartbeats.cancel()
            self._cancel_claimed_tasks()
            try:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self.drain_tasks(), CLEANUP_TIMEOUT_SECONDS)
            finally:
                for task in self._background_tasks:
                    task.cancel()

    async def claim_tasks(self, max_count: int) -> int:
        """Wait for capacity, start up to `max_count` tasks, and return their number."""
        slot_count = await self._executor.capacity.acquire_slots(min(max_count, _MAX_CLAIM_SIZE))
        # Shielded, because every task that Kitaru hands out needs a final status.
        return await asyncio.shield(self._start_background_task(self._claim_and_start(slot_count)))

    async def drain_tasks(self) -> None:
        while self._background_tasks:
            await asyncio.wait(self._background_tasks)

    def _cancel_claimed_tasks(self) -> None:
        self._is_canceled = True
        for event in self._cancel_events.values():
            event.set()

    def _start_background_task[T](self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(coroutine)
        self._background_tasks.add(task)
        task.add_done_callback(self._background_tasks.discard)
        return task

    async def _claim_and_start(self, slot_count: int) -> int:
        tasks = []
        try:
            tasks = (await self._client.tasks.claim(TaskClaimRequest(max_tasks=slot_count))).tasks
        finally:
            self._executor.capacity.release_slots(slot_count - len(tasks))
        self._executor.claim_policy.record_claim(emptied_queue=len(tasks) < slot_count)
        for claimed in tasks:
            self._cancel_events[claimed.task.id, claimed.task.attempt] = asyncio.Event()
            self._start_background_task(self._execute_task(claimed))
        if self._is_canceled:
            self._cancel_claimed_tasks()
        return len(tasks)

    async def _execute_task(self, claimed: TaskWithSpec) -> None:
        key = claimed.task.id, claimed.task.attempt
        try:
            self._on_task_end(await self._executor.execute_task(self._client, claimed, self._cancel_events[key]))
        finally:
            del self._cancel_events[key]

    async def _send_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(self._executor.config.heartbeat_interval)
            if not (events := {task_id: event for (task_id, _), event in self._cancel_events.items()}):
                continue
            try:
                request = WorkerHeartbeatRequest(task_ids=list(events))
                response = await self._client.workers.heartbeat(self.record.id, request)
            except KITARU_ERRORS as error:
                logger.warning("Heartbeat failed: %r", error)
            else:
                for task_id in response.cancel_task_ids:
                    events[task_id].set()


async def _poll_queue(client: KitaruAPIClient, worker: ResidentWorker, config: WorkerConfig) -> None:
    """Claim tasks until cancelled, or until the job that `worker` is scoped to has ended."""
    job_id = worker.record.scope.job_id
    while True:
        try:
            if count := await worker.claim_tasks(config.claim_batch_size or config.concurrency):
                logger.info("Claimed %d task(s).", count)
            elif job_id and (await client.jobs.get(job_id)).ended_at:
                return
            else:
                await asyncio.sleep(config.poll_interval)
        except KITARU_ERRORS as error:
            logger.warning("Claim request failed: %r", error)
            await asyncio.sleep(config.heartbeat_interval)
