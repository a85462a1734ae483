"""Keep two runs from judging the same sessions at once.

Kitaru has no locks, so a run holds this one by registering a marker worker that claims no task.
"""

import asyncio
import random
import uuid
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager, suppress

from kitaru.api_models.v1.task import TaskKind
from kitaru.api_models.v1.worker import LabelSelector, WorkerClaim, WorkerHeartbeatRequest, WorkerResponse, WorkerScope
from kitaru.client import KitaruAPIClient
from kitaru.client.exceptions import NotFoundError

from kitaru_jev.runs.worker.resident import WorkerIdentity, iter_workers_by_prefix
from kitaru_jev.storage.server.retry import CLEANUP_TIMEOUT_SECONDS, KITARU_ERRORS

_MAX_LISTED_SESSIONS = 2000
_MAX_HEARTBEAT_INTERVAL_SECONDS = 2
_MAX_MISSED_HEARTBEATS = 10
_EMPTY_SCOPE = WorkerScope(
    claims=[WorkerClaim(kind=TaskKind.EVALUATOR)],
    selectors=[LabelSelector(key="kitaru-jev/no-task", values=["none"], required=True)],
)


@asynccontextmanager
async def acquire_run_lock(
    client: KitaruAPIClient,
    name: str,
    session_ids: Collection[uuid.UUID],
    heartbeat_interval: float,
    warn: Callable[[str], None],
) -> AsyncIterator[None]:
    """Wait until no live run called `name` has any of `session_ids`, and block such runs until the block ends."""
    name, interval = f"turn-{name}", min(heartbeat_interval, _MAX_HEARTBEAT_INTERVAL_SECONDS)
    # An id is listed by its random suffix. A selection too large to list is assumed to overlap every other.
    suffixes = {session_id.hex[-10:] for session_id in session_ids if len(session_ids) <= _MAX_LISTED_SESSIONS}
    metadata = {"sessions": " ".join(suffixes), "beat": str(interval)}

    def has_overlap(other: WorkerResponse) -> bool:
        other_suffixes = other.metadata["sessions"].split()
        return not (suffixes and other_suffixes and suffixes.isdisjoint(other_suffixes))

    while True:
        identity = await WorkerIdentity.register(client, name, _EMPTY_SCOPE, metadata)
        heartbeats = asyncio.create_task(_send_heartbeats(identity, interval))
        try:
            others = [run async for run in iter_workers_by_prefix(client, name) if run.id != identity.record.id]
            if not (conflicting_run := next(filter(has_overlap, others), None)):
                yield
                return
        finally:
            heartbeats.cancel()
            with suppress(*KITARU_ERRORS, TimeoutError):
                await asyncio.wait_for(client.workers.delete(identity.record.id), CLEANUP_TIMEOUT_SECONDS)
        warn(f"Waiting for a run on {conflicting_run.runtime.hostname} with the same params and overlapping sessions.")
        await _wait_for_release(client, conflicting_run)
        await asyncio.sleep(random.uniform(0, 1))  # or two runs that backed off together would conflict again


async def _send_heartbeats(identity: WorkerIdentity, interval: float) -> None:
    client = identity.create_client()
    while True:
        await asyncio.sleep(interval)
        with suppress(*KITARU_ERRORS):
            await client.workers.heartbeat(identity.record.id, WorkerHeartbeatRequest(task_ids=[]))


async def _wait_for_release(client: KitaruAPIClient, run: WorkerResponse) -> None:
    """Wait until `run` ends or stops its heartbeats. Polls are counted, not seconds, so an outage expires no lock."""
    missed_count = 0
    with suppress(NotFoundError):
        while missed_count < _MAX_MISSED_HEARTBEATS:
            await asyncio.sleep(float(run.metadata["beat"]))
            previous, run = run, await client.workers.get(run.id)
            missed_count = missed_count + 1 if run.last_seen_at == previous.last_seen_at else 0
        await client.workers.delete(run.id)
