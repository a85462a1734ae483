"""Judge sessions as Kitaru jobs: create the jobs, serve them, and resubmit tasks that another worker failed."""

import asyncio
import hashlib
import json
import logging
import re
import uuid
from collections import Counter, defaultdict, deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import batched

from kitaru.api_models.v1.evaluation import EvaluationBatchCreateRequest
from kitaru.api_models.v1.filter import FilterCondition, FilterOp
from kitaru.api_models.v1.job import JobTasksListParams
from kitaru.api_models.v1.plugin import EvaluatorConfig
from kitaru.api_models.v1.task import TaskListParams, TaskResponse, TaskStatus
from kitaru.client import KitaruAPIClient
from kitaru.client.exceptions import APIError, NotFoundError

from kitaru_jev.errors import SetupError
from kitaru_jev.jev.error_mapping import is_setup_error
from kitaru_jev.runs.registration import REQUIREMENT
from kitaru_jev.runs.worker.executor import TaskExecutor
from kitaru_jev.runs.worker.resident import ResidentWorker, WorkerIdentity, build_worker_scope, iter_workers_by_prefix
from kitaru_jev.storage.server.client import PAGE_SIZE
from kitaru_jev.storage.server.retry import CLEANUP_TIMEOUT_SECONDS, KITARU_ERRORS

# A job may hold 100 tasks, but Kitaru locks it and reads all of them each time one ends, so small jobs are faster.
JOB_SIZE = 25
_MAX_OPEN_JOBS = 12
_MAX_RESUBMISSIONS = 20
_POLL_INTERVAL_SECONDS = 1.0
_ACTIVE_STATUSES = (TaskStatus.PENDING, TaskStatus.CLAIMED, TaskStatus.RUNNING)
_WORKER_NAME_PREFIX, _HOST_SEPARATOR = "kitaru-jev-run-", "-at-"
# Errors of a stock worker before the plugin starts: it has no uv, or uv cannot install the wheel.
_STARTUP_ERROR_MARKERS = ("Task runner failed", "Failed to prepare", "kitaru-jev==", "/kitaru-jev/`")
_REQUIRES_PYTHON_PATTERN = re.compile(r"kitaru-jev==\S+\s+(?:requires|depends\s+on)\s+Python\s*>=\s*(\d+\.\d+)")

type SessionsByJob = Mapping[uuid.UUID, Sequence[uuid.UUID]]


def build_worker_name(config: EvaluatorConfig) -> str:
    """Derive the name of a run's workers from `config`. A job has no metadata, so only this name identifies it."""
    return _WORKER_NAME_PREFIX + _compute_digest(json.dumps(config.model_dump(mode="json"), sort_keys=True))


async def find_tasks_of_other_hosts(client: KitaruAPIClient, host: str | None) -> set[uuid.UUID]:
    """Return the tasks that an embedded worker is known to have sent to an API host other than `host`."""
    if host is None:
        return set()
    worker_ids = [
        str(worker.id)
        async for worker in iter_workers_by_prefix(client, _WORKER_NAME_PREFIX)
        if _HOST_SEPARATOR in worker.name and not worker.name.endswith(_build_host_suffix(host))
    ]
    task_ids = set()
    for batch in batched(worker_ids, 100, strict=False):
        condition = FilterCondition(field="worker_id", op=FilterOp.IN, value=list(batch))
        task_ids |= {task.id async for task in client.tasks.iter(TaskListParams(filter=condition, size=PAGE_SIZE))}
    return task_ids


async def find_orphaned_jobs(client: KitaruAPIClient, worker_name: str, session_ids: set[uuid.UUID]) -> SessionsByJob:
    """Return the unfinished jobs of earlier runs called `worker_name` that lie within `session_ids`.

    The caller must hold the run lock, so that none of them belongs to a live run.
    """
    is_active = FilterCondition(field="status", op=FilterOp.IN, value=list(_ACTIVE_STATUSES))
    jobs = defaultdict(list)
    async for task in client.tasks.iter(TaskListParams(filter=is_active, size=PAGE_SIZE)):
        if task.input_session_id and not task.cancel_requested_at:
            jobs[task.job_id].append(task.input_session_id)
    if not (candidates := {job_id: ids for job_id, ids in jobs.items() if session_ids.issuperset(ids)}):
        return {}
    marked_job_ids = {worker.scope.job_id async for worker in iter_workers_by_prefix(client, worker_name)}
    return {job_id: ids for job_id, ids in candidates.items() if job_id in marked_job_ids}


def describe_python_mismatch(task_error: str) -> str | None:
    """Return the cause and the fix if `task_error` is uv's error for a worker whose Python is too old."""
    if not (match := _REQUIRES_PYTHON_PATTERN.search(task_error)):
        return None
    return (
        f"A stock worker runs on a Python older than {match[1]}, which {REQUIREMENT} requires. Restart it on Python "
        f"{match[1]} (build Kitaru's worker image with --build-arg PYTHON_VERSION={match[1]}), or use `kitaru-jev "
        "worker` and start the stock worker with `--selector kitaru/provider=`."
    )


@dataclass
class JobScheduler:
    """Without `executor` the jobs are left to other workers. `accepts_result` checks a task that one of them judged.

    An outage of jev cancels the jobs, unless `on_outage` is set: then each task retries until its deadline.
    """

    client: KitaruAPIClient
    config: EvaluatorConfig
    executor: TaskExecutor | None
    host: str | None
    agent_by_session: Mapping[uuid.UUID, uuid.UUID]
    accepts_result: Callable[[TaskResponse], bool]
    on_judged: Callable[[uuid.UUID, TaskResponse], Awaitable[None]]
    on_failed: Callable[[uuid.UUID, str], Awaitable[None]]
    warn: Callable[[str], None]
    on_outage: Callable[[], None] | None = None
    _pending_by_agent: defaultdict[uuid.UUID, deque[uuid.UUID]] = field(default_factory=lambda: defaultdict(deque))
    _resubmission_counts: Counter[uuid.UUID] = field(default_factory=Counter)
    _job_tasks: set[asyncio.Task[None]] = field(default_factory=set)
    _unfinished_job_ids: set[uuid.UUID] = field(default_factory=set)
    _has_warned: bool = False

    async def judge_sessions(self, session_ids: Sequence[uuid.UUID], orphaned_jobs: SessionsByJob) -> None:
        """Judge `session_ids` and finish `orphaned_jobs`. Any exception cancels every job."""
        for session_id in session_ids:
            self._enqueue_session(session_id)
        try:
            async with asyncio.TaskGroup() as self._task_group:
                for job_id, job_session_ids in orphaned_jobs.items():
                    self._start_job_task(job_id, job_session_ids)
                while self._pending_by_agent or self._job_tasks:
                    if self._pending_by_agent and len(self._job_tasks) < _MAX_OPEN_JOBS:
                        await self._create_job(await self._take_batch())
                    else:
                        await asyncio.wait(self._job_tasks, return_when=asyncio.FIRST_COMPLETED)
        except ExceptionGroup as errors:
            error: Exception = errors
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            raise error from None
        finally:  # other workers would judge, and bill, the remaining tasks
            job_ids, self._unfinished_job_ids = self._unfinished_job_ids, set()
            await asyncio.gather(*map(self._cancel_job, job_ids))

    def _enqueue_session(self, session_id: uuid.UUID) -> None:
        self._pending_by_agent[self.agent_by_session[session_id]].append(session_id)

    async def _take_batch(self) -> list[uuid.UUID]:
        size = JOB_SIZE
        if self.executor and self._resubmission_counts:
            # Any worker can claim a pending task. Once one has failed some, a job holds only what can start at once.
            size = await self.executor.capacity.wait_for_slots(JOB_SIZE)
        agent_id, pending = next(iter(self._pending_by_agent.items()))
        batch = [pending.popleft() for _ in range(min(size, len(pending)))]
        if not pending:
            del self._pending_by_agent[agent_id]
        return batch

    async def _create_job(self, session_ids: Sequence[uuid.UUID]) -> None:
        """Create a job, and return when its tasks are claimed, since the next job is not needed sooner."""
        request = EvaluationBatchCreateRequest(input_session_ids=list(session_ids), evaluators=[self.config])
        creation = asyncio.create_task(self.client.evaluations.create(request))
        try:
            job = await asyncio.shield(creation)
        except asyncio.CancelledError:
            with suppress(*KITARU_ERRORS, TimeoutError):
                self._unfinished_job_ids.add((await asyncio.wait_for(creation, CLEANUP_TIMEOUT_SECONDS)).id)
            raise
        except APIError as error:
            if error.status_code not in (404, 409, 422):
                raise
            # Bisect, so that one rejected session, or a lower job size limit, does not fail the other sessions.
            if len(session_ids) == 1:
                await self.on_failed(session_ids[0], error.detail)
            else:
                for half in batched(session_ids, (len(session_ids) + 1) // 2, strict=False):
                    await self._create_job(half)
        else:
            await self._start_job_task(job.id, session_ids).wait()

    async def _cancel_job(self, job_id: uuid.UUID) -> None:
        try:
            await asyncio.wait_for(self.client.jobs.cancel(job_id), CLEANUP_TIMEOUT_SECONDS)
        except (*KITARU_ERRORS, TimeoutError) as error:
            if not isinstance(error, APIError) or error.status_code not in (404, 409):  # the job had just ended
                logging.getLogger(__name__).warning("Job %s is still open. See `kitaru job cancel`.", job_id)

    def _start_job_task(self, job_id: uuid.UUID, session_ids: Sequence[uuid.UUID]) -> asyncio.Event:
        """Return an event that is set when the job's tasks are claimed."""
        self._unfinished_job_ids.add(job_id)
        claimed = asyncio.Event()
        task = self._task_group.create_task(self._serve_job(job_id, set(session_ids), claimed))
        self._job_tasks.add(task)
        task.add_done_callback(self._job_tasks.discard)
        task.add_done_callback(lambda _: claimed.set())
        return claimed

    async def _serve_job(self, job_id: uuid.UUID, remaining_ids: set[uuid.UUID], claimed: asyncio.Event) -> None:
        # The worker is registered even if it claims nothing, since it marks the job for `find_orphaned_jobs`.
        name = f"{build_worker_name(self.config)}-{job_id.hex}{_build_host_suffix(self.host)}"
        identity = await WorkerIdentity.register(self.client, name, build_worker_scope(job_id))
        ended_tasks: asyncio.Queue[TaskResponse] = asyncio.Queue()
        if self.executor:
            worker = ResidentWorker(identity, self.executor, ended_tasks.put_nowait)
            async with worker.keep_tasks_alive(), asyncio.TaskGroup() as group:
                claiming = group.create_task(_claim_job_tasks(worker, len(remaining_ids), claimed))
                await self._wait_for_job(job_id, remaining_ids, ended_tasks, worker)
                claiming.cancel()
        else:
            claimed.set()
            await self._wait_for_job(job_id, remaining_ids, ended_tasks, None)
        self._unfinished_job_ids.remove(job_id)

    async def _wait_for_job(
        self,
        job_id: uuid.UUID,
        remaining_ids: set[uuid.UUID],
        ended_tasks: asyncio.Queue[TaskResponse],
        worker: ResidentWorker | None,
    ) -> None:
        """`worker` reports to `ended_tasks`, so Kitaru is polled only while a remaining task is not among its own."""
        while remaining_ids:
            tasks = []
            with suppress(TimeoutError):
                tasks = [await asyncio.wait_for(ended_tasks.get(), _POLL_INTERVAL_SECONDS)]
            if not tasks and (not worker or worker.task_count < len(remaining_ids)):
                try:
                    tasks = [task async for task in self.client.jobs.iter_tasks(job_id, JobTasksListParams(size=100))]
                except NotFoundError:
                    while remaining_ids:
                        await self.on_failed(remaining_ids.pop(), "The session's job was deleted.")
            for task in tasks:
                session_id = task.input_session_id
                if session_id and session_id in remaining_ids and task.status not in _ACTIVE_STATUSES:
                    remaining_ids.remove(session_id)
                    is_local = bool(worker and task.worker_id == worker.record.id)
                    await self._handle_ended_task(session_id, task, is_local)
            self._check_jev_availability()

    def _check_jev_availability(self) -> None:
        try:
            if self.executor:
                self.executor.claim_policy.check_availability()
        except SetupError:
            if not self.on_outage:
                raise
            self.on_outage()

    async def _handle_ended_task(self, session_id: uuid.UUID, task: TaskResponse, is_local: bool) -> None:
        error = task.error or f"The task was {task.status}."
        if task.status == TaskStatus.COMPLETED:
            if is_local or not self.executor or self.accepts_result(task):
                await self.on_judged(session_id, task)
                return
            error = "Another worker claimed the task, and a different model answered it."
        elif python_mismatch := describe_python_mismatch(error):
            if not self.executor:
                raise SetupError(python_mismatch)
            if not self._has_warned:
                self.warn(python_mismatch)
            error, self._has_warned = python_mismatch, True
        can_retry = not is_local if self.executor else any(marker in error for marker in _STARTUP_ERROR_MARKERS)
        if can_retry and not task.cancel_requested_at and self._resubmission_counts[session_id] < _MAX_RESUBMISSIONS:
            self._resubmission_counts[session_id] += 1
            self._enqueue_session(session_id)
        elif is_setup_error(error):
            raise SetupError(error)
        else:
            await self.on_failed(session_id, error)


async def _claim_job_tasks(worker: ResidentWorker, task_count: int, claimed: asyncio.Event) -> None:
    """Claim the job's `task_count` tasks as capacity allows, and then any that Kitaru requeues."""
    while task_count > 0 and (claimed_count := await worker.claim_tasks(task_count)):
        task_count -= claimed_count
    claimed.set()
    while True:
        await asyncio.sleep(2 * _POLL_INTERVAL_SECONDS)
        while await worker.claim_tasks(JOB_SIZE):
            pass


def _build_host_suffix(host: str | None) -> str:
    """A worker's name records the API `host`, since neither a job nor a row has a field for it."""
    return _HOST_SEPARATOR + _compute_digest(host) if host else ""


def _compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
