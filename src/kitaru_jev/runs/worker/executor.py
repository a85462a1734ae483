"""Execute a claimed task: in this process if it is pinned to this release, otherwise in Kitaru's subprocess."""

import asyncio
import inspect
import json
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from importlib.metadata import version
from operator import attrgetter
from typing import Any

from kitaru.api_models.v1.session_node import SessionWithNodesResponse
from kitaru.api_models.v1.task import (
    EvaluationTaskDetails,
    PackagePluginSpec,
    TaskResponse,
    TaskSpecResponse,
    TaskStatus,
    TaskUpdateRequest,
    TaskWithSpec,
)
from kitaru.client import KitaruAPIClient
from kitaru.client.exceptions import APIError, NotFoundError
from kitaru.task.evaluator import SessionView
from kitaru.worker import WorkerConfig
from typesafe_sdk import constants
lazy from kitaru.worker import blob_cache, context, task_runner, worker

from kitaru_jev.concurrency import cancel_tasks, wait_for_first
from kitaru_jev.errors import InputError, RateLimitError
from kitaru_jev.findings.rubric import FindingsRubric
from kitaru_jev.jev import request_scope
from kitaru_jev.jev.client import is_network_variable
from kitaru_jev.jev.retry import DeadlineExceededError
from kitaru_jev.runs.registration import is_this_release
from kitaru_jev.runs.worker.capacity import Capacity, ClaimPolicy, Connection
from kitaru_jev.storage.server.retry import KITARU_ERRORS
from kitaru_jev.text import escape_control_characters
from kitaru_jev.verdicts.rubric import QuestionRubric, Rubric, judge_session

logger = logging.getLogger("kitaru.worker")
# The unexported names of kitaru.worker that this package uses, and the arguments that it calls each with.
_REQUIRED_KITARU_INTERNALS: dict[str, tuple[str, ...] | None] = {
    "task_runner:TaskRunner": ("ctx",),
    "task_runner:TaskRunner.execute": ("self", "claimed", "canceled"),
    "context:ExecutionContext": ("client", "blob_cache", "payload_cache"),
    "blob_cache:BlobCache": ("root", "max_bytes"),
    "worker:detect_runtime": (),
    "worker:default_worker_name": (),
    "worker:DEFAULT_BLOB_CACHE_ROOT": None,
    "worker:DEFAULT_PAYLOAD_CACHE_ROOT": None,
    "worker:PAYLOAD_CACHE_MAX_BYTES": None,
}
_RUBRIC_TYPES: dict[str, type[Rubric]] = {rubric.entrypoint: rubric for rubric in (QuestionRubric, FindingsRubric)}


def check_kitaru_compatibility() -> None:
    """Raise if the installed Kitaru lacks one of `_REQUIRED_KITARU_INTERNALS`, before any task is claimed."""
    for reference, arguments in _REQUIRED_KITARU_INTERNALS.items():
        module, name = reference.split(":")
        try:
            attribute = attrgetter(name)(import_module(f"kitaru.worker.{module}"))
            if arguments is not None:
                inspect.signature(attribute).bind(**dict.fromkeys(arguments))
        except ImportError, AttributeError, TypeError:
            raise InputError(
                f"kitaru-jev's worker needs kitaru.worker.{module}.{name}, which Kitaru {version('kitaru')} has moved "
                "or changed. Install kitaru==0.27.2, or judge on a stock worker with `run --no-worker`."
            ) from None


def get_rubric_type(spec: TaskSpecResponse) -> type[Rubric] | None:
    """Return the rubric that judges the task in-process, or None if the task needs a subprocess."""
    plugin = spec.details.plugin if isinstance(spec.details, EvaluationTaskDetails) else None
    if not isinstance(plugin, PackagePluginSpec) or not is_this_release(plugin.requirement) or spec.hooks:
        return None
    # Proxies and certificates are read from the process's environment, which all in-process tasks share.
    if any(map(is_network_variable, spec.env | spec.secret_env)):
        return None
    return _RUBRIC_TYPES.get(plugin.entrypoint)


@dataclass
class TaskExecutor:
    """Executes the tasks of every worker in a process. `on_session_loaded` is called with each session it reads."""

    config: WorkerConfig
    on_session_loaded: Callable[[SessionView], None] = lambda session: None
    claim_policy: ClaimPolicy = field(default_factory=ClaimPolicy)

    def __post_init__(self) -> None:
        self.capacity = Capacity(self.config.concurrency, self.claim_policy.count_claimable)

    async def execute_task(
        self, client: KitaruAPIClient, claimed: TaskWithSpec, canceled: asyncio.Event
    ) -> TaskResponse:
        """Return the finished task, or the task as claimed if it is left for Kitaru to requeue."""
        task_client, connection = client.with_token(claimed.token.get_secret_value()), _get_connection(claimed.spec)
        try:
            try:
                with self.claim_policy.track_task(connection):
                    if not (rubric_type := get_rubric_type(claimed.spec)):
                        return await self._run_in_subprocess(client, claimed, canceled)
                    update = await self._run_in_process(task_client, claimed, canceled, rubric_type)
            except KITARU_ERRORS:
                raise
            except Exception as error:
                if isinstance(error, RateLimitError | DeadlineExceededError) and self.claim_policy.should_requeue(
                    connection, claimed.task.attempt, claimed.spec.timeout_seconds
                ):
                    logger.info("Task %s was rate limited until its deadline; Kitaru will requeue it.", claimed.task.id)
                    return claimed.task
                message = escape_control_characters(str(error) or repr(error))
                update = TaskUpdateRequest(status=TaskStatus.FAILED, error=message)
            finally:
                self.capacity.release_slots(1)  # another task can start while Kitaru stores this one's result
            return await self._update_task(task_client, claimed.task, update)
        except KITARU_ERRORS as error:
            # A reported failure is final, whereas an abandoned task is requeued.
            logger.info("Task %s is left for Kitaru to requeue: %r", claimed.task.id, error)
            return claimed.task

    async def _run_in_subprocess(
        self, client: KitaruAPIClient, claimed: TaskWithSpec, canceled: asyncio.Event
    ) -> TaskResponse:
        spec, values = claimed.spec, claimed.spec.env | claimed.spec.secret_env
        if constants.BASE_URL_ENV in values and constants.API_KEY_ENV not in values:
            # The subprocess inherits this environment, whose key must not be sent to a connection's base URL.
            spec = spec.model_copy(update={"secret_env": spec.secret_env | {constants.API_KEY_ENV: ""}})
        os.environ["KITARU_API_URL"] = client.base_url  # Kitaru's task runner reads it for the subprocess
        execution_context = context.ExecutionContext(
            client=client,
            blob_cache=blob_cache.BlobCache(self.config.blob_cache_root or worker.DEFAULT_BLOB_CACHE_ROOT),
            payload_cache=blob_cache.BlobCache(
                self.config.payload_cache_root or worker.DEFAULT_PAYLOAD_CACHE_ROOT, worker.PAYLOAD_CACHE_MAX_BYTES
            ),
        )
        runner = task_runner.TaskRunner(execution_context)
        async with self.capacity.subprocess_slots:
            return await runner.execute(claimed.model_copy(update={"spec": spec}), canceled)

    async def _run_in_process(
        self, client: KitaruAPIClient, claimed: TaskWithSpec, canceled: asyncio.Event, rubric_type: type[Rubric]
    ) -> TaskUpdateRequest:
        if canceled.is_set():
            return TaskUpdateRequest(status=TaskStatus.CANCELED)
        try:
            result = await wait_for_first(self._judge_task(client, claimed, rubric_type), canceled.wait())
        except TimeoutError:
            error = f"Task timed out after {claimed.spec.timeout_seconds} seconds."
            return TaskUpdateRequest(status=TaskStatus.TIMED_OUT, error=error)
        if isinstance(result, list):
            return TaskUpdateRequest(status=TaskStatus.COMPLETED, result=result)
        return TaskUpdateRequest(status=TaskStatus.CANCELED)

    async def _judge_task(self, client: KitaruAPIClient, claimed: TaskWithSpec, rubric_type: type[Rubric]) -> list[Any]:
        """Return the task's rows as JSON data. Its timeout starts when its session has been read."""
        spec = claimed.spec
        assert isinstance(spec.details, EvaluationTaskDetails)
        rubric, path = rubric_type(spec.details.params), f"/api/v1/sessions/{spec.details.input_session_id}/full"

        async def read_session() -> bytes:
            try:
                return (await client.request("GET", path)).content
            except NotFoundError:
                raise InputError("The session was deleted before it could be judged.") from None

        async with self.capacity.load_session(read_session) as content, asyncio.timeout(spec.timeout_seconds):
            response = SessionWithNodesResponse.model_validate(json.loads(content))
            session = SessionView(session=response.session, nodes=response.nodes)
            self.on_session_loaded(session)

            async def compute_rows() -> list[Any]:
                rows = await judge_session(session, rubric, self.claim_policy.get_client(_get_connection(spec)))
                return [row.model_dump(mode="json") for row in rows]

            with request_scope(spec.timeout_seconds):
                judging = asyncio.create_task(compute_rows())
            try:
                # Sent while jev's request is in flight, when Kitaru would otherwise be idle.
                await self._update_task(client, claimed.task, TaskUpdateRequest(status=TaskStatus.RUNNING))
                return await judging
            finally:
                await cancel_tasks([judging])

    async def _update_task(
        self, client: KitaruAPIClient, task: TaskResponse, update: TaskUpdateRequest
    ) -> TaskResponse:
        try:
            async with self.capacity.acquire_update_slot():
                return await client.tasks.update(task.id, update)
        except APIError as error:
            # 409 means that Kitaru requeued the task, or that this is a retry after a lost response. Reading the task
            # cannot distinguish them, since a stale task is listed as requeued before it is. Kitaru itself rejects a
            # late result.
            if error.status_code != 409:
                raise
            return task


def _get_connection(spec: TaskSpecResponse) -> Connection:
    return frozenset((spec.env | spec.secret_env).items())
