"""Judge the sessions on a server that lack current rows, and record an outcome for every session."""

import os
import uuid
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import batched, chain
from typing import Any, NamedTuple

from kitaru.api_models.v1.connection import ConnectionListParams, ConnectionResponse
from kitaru.api_models.v1.plugin import EvaluatorConfig
from kitaru.api_models.v1.task import TaskResponse
from kitaru.client.exceptions import NotFoundError
from kitaru.task.evaluator import SessionView
from typesafe_sdk import constants

from kitaru_jev.concurrency import DEFAULT_CONCURRENCY, map_concurrently
from kitaru_jev.errors import InputError, SetupError
from kitaru_jev.jev.error_mapping import MISSING_KEY_MESSAGE
from kitaru_jev.runs import jobs
from kitaru_jev.runs.registration import PROVIDER, resolve_evaluator
from kitaru_jev.runs.reuse import ReusePolicy
from kitaru_jev.runs.run_lock import acquire_run_lock
from kitaru_jev.runs.summary import RunSummary, collect_models
from kitaru_jev.runs.worker.capacity import ClaimPolicy
from kitaru_jev.runs.worker.executor import TaskExecutor, check_kitaru_compatibility
from kitaru_jev.runs.worker.resident import has_api_key, load_worker_config
from kitaru_jev.storage.files.results import Row
from kitaru_jev.storage.server.client import KitaruServer, ListedSession, build_equals_filter
from kitaru_jev.storage.sessions.metadata import SessionMetadata
from kitaru_jev.storage.sessions.readers import NamedSession
from kitaru_jev.text import escape_control_characters, parse_host

_MAX_CONCURRENT_READS = 4


class _StoredRows(NamedTuple):
    session_id: uuid.UUID
    rows: list[Row]


@dataclass
class ServerRun:
    """If `concurrency` is None, the run has no embedded worker and leaves its jobs to other workers."""

    server: KitaruServer
    summary: RunSummary
    concurrency: int | None
    evaluator: str | None = None
    connection: str | None = None
    force: bool = False
    warn: Callable[[str], None] = lambda text: None
    on_outage: Callable[[], None] | None = None
    _other_host_task_ids: set[uuid.UUID] | None = None
    _pending_ids: set[uuid.UUID] = field(default_factory=set)
    _metadata: dict[uuid.UUID, SessionMetadata] = field(default_factory=dict)
    # Sessions that only --force judges again. Their rows in the file remain valid if the run stops.
    _forced_ids: set[uuid.UUID] = field(default_factory=set)

    async def judge_sessions(self, sessions: Sequence[ListedSession]) -> None:
        if self.concurrency:
            check_kitaru_compatibility()
        client, rubric = self.server.client, self.summary.rubric
        name, version, _ = await resolve_evaluator(client, self.evaluator or rubric.default_name, rubric.entrypoint)
        connection = await self._find_connection()
        self._config = EvaluatorConfig(
            evaluator=name,
            version=version,
            params=rubric.dump_params(),
            connection_id=connection.id if connection and self.connection else None,
        )
        base_url = self._resolve_setting(connection, constants.BASE_URL_ENV, constants.DEFAULT_BASE_URL)
        default_model = self._resolve_setting(connection, constants.DEFAULT_MODEL_ENV, constants.DEFAULT_MODEL)
        self._reuse = ReusePolicy[_StoredRows](rubric.params.model or default_model, base_url)
        self._host = parse_host(base_url or "")
        self._sessions = {session.id: session for session in sessions}
        replay_ids = [session.id for session in sessions if session.is_replay]
        replays = await self.server.list_replays("result_session_id", replay_ids)
        self._baseline_ids = {replay.result_session_id: str(replay.baseline_session_id) for replay in replays}
        worker_config = load_worker_config(id=None, concurrency=self.concurrency or 1)
        claim_policy = ClaimPolicy(DEFAULT_CONCURRENCY, serves_queue=False)
        self._scheduler = jobs.JobScheduler(
            client,
            self._config,
            TaskExecutor(worker_config, self._cache_metadata, claim_policy) if self.concurrency else None,
            self._host,
            agent_by_session={session.id: session.agent_id for session in sessions},
            accepts_result=self._accepts_result,
            on_judged=self._record_judged,
            on_failed=self._record_failed,
            warn=self.warn,
            on_outage=self.on_outage,
        )
        worker_name = jobs.build_worker_name(self._config)
        async with acquire_run_lock(client, worker_name, self._sessions, worker_config.heartbeat_interval, self.warn):
            orphaned_jobs = await jobs.find_orphaned_jobs(client, worker_name, set(self._sessions))
            adopted_ids, unjudged_ids = set(chain(*orphaned_jobs.values())), []
            for batch in batched(
                (session for session in sessions if session.id not in adopted_ids), 1000, strict=False
            ):
                unjudged_ids += await self._select_unjudged(batch)
            await self._run_jobs(unjudged_ids, orphaned_jobs)
            for outdated in self._reuse.iter_outdated(self.summary):
                await self._run_jobs([stored.session_id for stored in outdated], {})
            await self._skip_sessions([stored for stored, _ in self._reuse.deferred])

    async def _find_connection(self) -> ConnectionResponse | None:
        """Return the connection whose name or id is `self.connection`, or else the default connection."""
        name, params = self.connection, ConnectionListParams(filter=build_equals_filter("provider", PROVIDER))
        async for connection in self.server.client.connections.iter(params):
            if connection.default if name is None else name in (connection.name, str(connection.id)):
                return connection
        if name is not None:
            raise InputError(f"There is no {PROVIDER} connection {name!r}. See `kitaru connection list`.")
        if self.concurrency and not has_api_key():
            raise SetupError(MISSING_KEY_MESSAGE)
        return None

    def _resolve_setting(self, connection: ConnectionResponse | None, name: str, default: str) -> str | None:
        """Return the variable `name` as the worker will see it, or None if it is a secret or on another machine."""
        if connection and name in connection.secret_keys:
            return None
        if connection and name in connection.env:
            return connection.env[name].strip() or default
        return (os.environ.get(name, "").strip() or default) if self.concurrency else None

    async def _run_jobs(self, session_ids: Sequence[uuid.UUID], orphaned_jobs: jobs.SessionsByJob) -> None:
        self._pending_ids = set(chain(session_ids, *orphaned_jobs.values()))
        if not self.summary.stopped:
            try:
                await self._scheduler.judge_sessions(session_ids, orphaned_jobs)
            except SetupError as error:
                self.summary.stopped = escape_control_characters(str(error))
        for session_id in sorted(self._pending_ids):
            fields = self._pop_session_fields(session_id)
            self.summary.record_unreached(str(session_id), session_id in self._forced_ids, **fields)

    async def _select_unjudged(self, sessions: Sequence[ListedSession]) -> list[uuid.UUID]:
        """Record the sessions that are in progress or have current rows, and return the ids of the others."""
        row_names = self.summary.rubric.row_names
        rows_by_session = await self._load_latest_rows([] if self.force and not self.summary.writer else sessions)
        unjudged_ids, current = [], []
        for session in sessions:
            rows = rows_by_session[session.id]
            stored = _StoredRows(session.id, [rows[name] for name in row_names if name in rows])
            models = collect_models(stored.rows)
            if session.in_progress:
                self.summary.record_in_progress(str(session.id), **self._pop_session_fields(session.id))
            elif len(stored.rows) < len(row_names) or not self._reuse.accepts_models(models):
                unjudged_ids.append(session.id)
            elif self.force:
                unjudged_ids.append(session.id)
                if self._is_in_results_file(stored):
                    self._forced_ids.add(session.id)
            elif self._reuse.should_defer(models):
                self._reuse.deferred.append((stored, models))
            else:
                current.append(stored)
        await self._skip_sessions(current)
        return unjudged_ids

    async def _load_latest_rows(self, sessions: Sequence[ListedSession]) -> defaultdict[uuid.UUID, dict[str, Row]]:
        """Return each session's latest rows by name, if they match this evaluator version, params and API host."""
        latest: defaultdict[uuid.UUID, dict[str, Row]] = defaultdict(dict)
        for row in await self.server.list_evaluations([session.id for session in sessions]):
            if (
                (row.evaluator_name, row.evaluator_version) != (self._config.evaluator, self._config.version)
                or not self._sessions[row.session_id].is_judged_by(row)
                or not self.summary.rubric.matches_params(row.evaluator_params)
            ):
                continue
            if self._other_host_task_ids is None:  # lazy, because it lists every worker of every run
                self._other_host_task_ids = await jobs.find_tasks_of_other_hosts(self.server.client, self._host)
            if row.task_id in self._other_host_task_ids:
                latest[row.session_id].pop(row.name, None)
            else:
                fingerprint = str(row.task_id)
                latest[row.session_id][row.name] = Row.from_evaluation(
                    row, evaluator_params=None, fingerprint=fingerprint
                )
        return latest

    def _is_in_results_file(self, stored: _StoredRows) -> bool:
        writer = self.summary.writer
        return bool(writer and writer.find_reusable(str(stored.session_id), str(stored.rows[0].fingerprint)))

    async def _skip_sessions(self, current: Sequence[_StoredRows]) -> None:
        copied_ids = [stored.session_id for stored in current if not self._is_in_results_file(stored)]
        await map_concurrently(self._fetch_metadata, copied_ids, _MAX_CONCURRENT_READS)
        for stored in current:
            if writer := self.summary.writer:
                fields = self._pop_session_fields(stored.session_id)
                if self._is_in_results_file(stored):
                    writer.mark_reused(str(stored.session_id), **fields)
                else:
                    self.summary.write_rows([row.model_copy(update=fields) for row in stored.rows])
            self.summary.record_skipped(self.summary.get_statuses(stored.rows))

    async def _fetch_metadata(self, session_id: uuid.UUID) -> None:
        """The results file records a session's models and tools, which only its nodes contain."""
        if self.summary.writer and session_id not in self._metadata:
            with suppress(NotFoundError):  # deleted since it was selected
                response = await self.server.client.sessions.get_with_nodes(session_id)
                self._cache_metadata(SessionView(session=response.session, nodes=response.nodes))

    def _cache_metadata(self, view: SessionView) -> None:
        if self.summary.writer:
            named = NamedSession.from_listing(view, self._sessions[view.session.id].unmasked_metadata)
            self._metadata[view.session.id] = SessionMetadata.from_view(named, self.summary.rubric.params.redact)

    def _pop_session_fields(self, session_id: uuid.UUID) -> dict[str, Any]:
        """Return the fields that all of a session's rows share, and drop its cached metadata."""
        redact = self.summary.rubric.params.redact
        metadata = self._metadata.pop(session_id, None) or self._sessions[session_id].get_masked_metadata(redact)
        return {"session": metadata, "baseline_session_id": self._baseline_ids.get(session_id)}

    def _accepts_result(self, task: TaskResponse) -> bool:
        rows = (Row(**result, session_id=str(task.input_session_id)) for result in task.result)
        return self._reuse.accepts_models(collect_models(rows))

    async def _record_judged(self, session_id: uuid.UUID, task: TaskResponse) -> None:
        await self._fetch_metadata(session_id)
        self._pending_ids.discard(session_id)
        fields = self._pop_session_fields(session_id) | {
            "session_id": str(session_id),
            "fingerprint": str(task.id),
            "evaluator_name": self._config.evaluator,
            "evaluator_version": self._config.version,
        }
        self.summary.record_judged([Row(**result, **fields) for result in task.result])

    async def _record_failed(self, session_id: uuid.UUID, error: str) -> None:
        await self._fetch_metadata(session_id)
        self._pending_ids.discard(session_id)
        self.summary.record_failed(str(session_id), error, **self._pop_session_fields(session_id))
