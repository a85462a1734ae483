"""Judge sessions in this process, without a Kitaru server."""

import asyncio
import hashlib
import pickle
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass, field, replace
from tempfile import SpooledTemporaryFile
from typing import IO, NamedTuple

from kitaru.api_models.v1.evaluation import EvaluationResult
from kitaru.task.evaluator import SessionView
from pydantic_core import to_json

from kitaru_jev.concurrency import cancel_tasks, get_loop_time, run_in_thread
from kitaru_jev.errors import InputError, JevError, RateLimitError, SetupError, TooLargeError
from kitaru_jev.jev import JevClient, create_judge
from kitaru_jev.jev.retry import DeadlineExceededError
from kitaru_jev.runs.reuse import ReusePolicy
from kitaru_jev.runs.shared_results import SharedResults
from kitaru_jev.runs.summary import RunSummary
from kitaru_jev.state import State
from kitaru_jev.storage.files.results import Row
from kitaru_jev.storage.files.results_writer import ResultsWriter
from kitaru_jev.storage.sessions.digest import compute_session_digest, is_same_content, shorten_digest
from kitaru_jev.storage.sessions.metadata import SessionMetadata, format_session_id
from kitaru_jev.storage.sessions.readers import UnreadableSession
from kitaru_jev.verdicts.rows import build_unavailable_rows

_MAX_DEFERRED_BYTES_IN_MEMORY = 32 * 1024 * 1024
_MAX_SHARED_BYTES_IN_MEMORY = 4 * 1024 * 1024
_READ_BATCH_SECONDS = 0.02
_AVAILABILITY_POLL_SECONDS = 0.1


class _Job(NamedTuple):
    session_id: str
    metadata: SessionMetadata
    fingerprint: str
    state: State | TooLargeError
    copy_key: str | None


class _UnusableSession(NamedTuple):
    """`error` is None for a session in progress."""

    session_id: str
    metadata: SessionMetadata
    error: str | None


async def run_file_sessions(
    sessions: Iterable[SessionView | UnreadableSession],
    summary: RunSummary,
    client: JevClient,
    concurrency: int,
    force: bool,
) -> None:
    """Judge `sessions`, which is iterated in a thread. An error that affects every session sets `summary.stopped`."""
    if concurrency < 1:
        raise InputError(f"concurrency must be at least 1, not {concurrency}.")
    reuse = ReusePolicy[int](summary.rubric.params.model or client.model, client.base_url)
    with (
        SpooledTemporaryFile(_MAX_DEFERRED_BYTES_IN_MEMORY) as deferred_file,
        SpooledTemporaryFile(_MAX_SHARED_BYTES_IN_MEMORY) as shared_file,
    ):
        run = _FileRun(summary, client, concurrency, force, reuse, deferred_file, SharedResults(shared_file))
        await run.judge_jobs(run.iter_jobs(sessions))
        for offsets in reuse.iter_outdated(summary):
            await run.judge_jobs(run.iter_deferred_jobs(offsets))
        async for job in run.iter_deferred_jobs([offset for offset, _ in reuse.deferred]):
            run.skip_job(job)


def check_appended_ids(sessions: Iterable[SessionView | UnreadableSession], writer: ResultsWriter) -> None:
    """Raise InputError if one of `sessions` would replace the rows of other content under a user-supplied id."""
    for view in sessions:
        if isinstance(view, UnreadableSession) or view.session.status == "in_progress":
            continue
        stored_digest = writer.digests_by_user_id.get(str(view.session.id))
        if stored_digest and not is_same_content(stored_digest, compute_session_digest(view)):
            metadata = SessionMetadata.from_view(view, writer.rubric.params.redact)
            raise InputError(
                f"Cannot use --append: {writer.path} has rows for other content under the id of session "
                f"{format_session_id(view.session.id, metadata.external_id)}. Give each session a unique id, use "
                "another --out, or add --force to replace those rows."
            )


@dataclass
class _FileRun:
    """Jobs that `reuse` defers are pickled to `deferred_file`, since the sessions can be iterated only once."""

    summary: RunSummary
    client: JevClient
    concurrency: int
    force: bool
    reuse: ReusePolicy[int]
    deferred_file: IO[bytes]
    shared: SharedResults[list[EvaluationResult]]
    _running: dict[asyncio.Task[tuple[list[EvaluationResult], bool]], _Job] = field(default_factory=dict)

    async def judge_jobs(self, jobs: AsyncIterator[_Job]) -> None:
        try:
            if not self.summary.stopped:
                async for job in jobs:
                    self._running[asyncio.create_task(self._judge_once(job))] = job
                    await self._collect_results(max_running=self.concurrency - 1)
                await self._collect_results(max_running=0)
        except SetupError as error:
            self.summary.stopped = str(error)
        finally:
            await cancel_tasks(self._running)
        # Unreached sessions are written as errors, so that no gate can pass on a subset.
        for task in list(self._running):
            self._record_unreached(self._running.pop(task))
        if self.summary.writer:
            async for job in jobs:
                self._record_unreached(job)

    async def iter_jobs(self, sessions: Iterable[SessionView | UnreadableSession]) -> AsyncIterator[_Job]:
        """Yield the sessions that need a request, and record the others."""
        summary, fingerprints, in_progress = self.summary, dict[str, str](), dict[str, SessionMetadata]()
        async for item in _iter_in_thread(map(self._prepare_session, sessions)):
            match item:
                case UnreadableSession():
                    summary.record_failed(item.session_id, item.reason, source=item.source)
                case _UnusableSession(error=str(error)):
                    summary.record_failed(item.session_id, error, session=item.metadata)
                case _UnusableSession():
                    in_progress[item.session_id] = item.metadata
                case _Job() if item.session_id not in fingerprints:
                    fingerprints[item.session_id] = item.fingerprint
                    if self.force or not self._try_reuse(item):
                        yield item
                case _Job() if fingerprints[item.session_id] == item.fingerprint:
                    summary.record_repeated()
                case _:
                    error = "An earlier line has this session id with other content."
                    summary.record_failed(None, error, source=item.session_id)
        for session_id, metadata in in_progress.items():
            if session_id in fingerprints:  # another export contains the finished session
                summary.record_repeated()
            else:
                summary.record_in_progress(session_id, session=metadata)

    def iter_deferred_jobs(self, offsets: Iterable[int]) -> AsyncIterator[_Job]:
        def load_job(offset: int) -> _Job:
            self.deferred_file.seek(offset)
            job: _Job = pickle.load(self.deferred_file)
            return job

        return _iter_in_thread(map(load_job, offsets))

    def skip_job(self, job: _Job) -> None:
        assert self.summary.writer
        stored = self.summary.writer.find_reusable(job.session_id, job.fingerprint)
        assert stored
        self.summary.writer.mark_reused(job.session_id, session=job.metadata)
        self.summary.record_skipped(stored.statuses)

    def _prepare_session(self, view: SessionView | UnreadableSession) -> _Job | _UnusableSession | UnreadableSession:
        """This runs in the reading thread, so it must not change `summary`."""
        if isinstance(view, UnreadableSession):
            return view
        rubric = self.summary.rubric
        session_id, metadata = str(view.session.id), SessionMetadata.from_view(view, rubric.params.redact)
        if view.session.status == "in_progress":
            return _UnusableSession(session_id, metadata, None)
        state: State | TooLargeError
        try:
            state = rubric.build_state(view)
        except TooLargeError as error:
            state = error
        except InputError as error:
            return _UnusableSession(session_id, metadata, str(error))
        fingerprint = self._compute_fingerprint(metadata, state)
        return _Job(session_id, metadata, fingerprint, state, getattr(view, "copy_key", None))

    def _compute_fingerprint(self, metadata: SessionMetadata, state: State | TooLargeError) -> str:
        """Hash all that decides a row, besides the params. The short digest is the same for a masked export."""
        inputs: list[object] = [self.client.host, self.reuse.model, shorten_digest(metadata.digest or "")]
        if isinstance(state, State):
            # A truncation mark in the metadata changes neither the digest nor the fields.
            inputs += state.fields, sorted({gap.description for gap in state.gaps})
        return hashlib.sha256(to_json(inputs)).hexdigest()

    def _try_reuse(self, job: _Job) -> bool:
        """Skip or defer `job` if it has reusable rows, and return whether it has."""
        if (models := self._get_reusable_models(job)) is None:
            return False
        if self.reuse.should_defer(models):
            self.reuse.deferred.append((self.deferred_file.tell(), models))
            state = replace(job.state, transcript=None) if isinstance(job.state, State) else job.state
            pickle.dump(job._replace(state=state), self.deferred_file)
        else:
            self.skip_job(job)
        return True

    def _get_reusable_models(self, job: _Job) -> frozenset[str] | None:
        stored = self.summary.writer and self.summary.writer.find_reusable(job.session_id, job.fingerprint)
        return stored.models if stored and self.reuse.accepts_models(stored.models) else None

    def _record_unreached(self, job: _Job) -> None:
        has_reusable_rows = self.force and self._get_reusable_models(job) is not None
        self.summary.record_unreached(job.session_id, has_reusable_rows, session=job.metadata)

    async def _collect_results(self, max_running: int) -> None:
        while len(self._running) > max_running:
            self.client.check_availability()
            await asyncio.wait(self._running, timeout=_AVAILABILITY_POLL_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            for task, job in [entry for entry in self._running.items() if entry[0].done()]:
                provenance = {"session_id": job.session_id, "fingerprint": job.fingerprint, "session": job.metadata}
                try:
                    results, is_shared = task.result()
                    self.summary.record_judged([Row(**provenance, **dict(result)) for result in results], is_shared)
                except SetupError:
                    raise
                except JevError as error:
                    self.summary.record_failed(job.session_id, str(error), session=job.metadata)
                del self._running[task]

    async def _judge_once(self, job: _Job) -> tuple[list[EvaluationResult], bool]:
        """Return the results of `job`, and whether they come from an identical chat's request."""
        if job.copy_key is None:
            return await self._judge_job(job), False
        return await self.shared.compute_once(job.copy_key, lambda: self._judge_job(job))

    async def _judge_job(self, job: _Job, retry_count: int = 2) -> list[EvaluationResult]:
        rubric = self.summary.rubric
        if isinstance(job.state, TooLargeError):
            return build_unavailable_rows(rubric.row_names, str(job.state), None)
        started_at = get_loop_time()
        try:
            return await rubric.judge_state(job.state, create_judge(self.client, rubric.params))
        except RateLimitError, DeadlineExceededError:
            if not retry_count or not self.client.health.is_contended(since=started_at):
                raise
        return await self._judge_job(job, retry_count - 1)


async def _iter_in_thread[T](items: Iterator[T]) -> AsyncIterator[T]:
    """Advance `items` in a thread, in batches, since a thread switch costs about as much as a small session."""

    def read_batch() -> list[T]:
        batch, deadline = [], time.monotonic() + _READ_BATCH_SECONDS
        for item in items:
            batch.append(item)
            if time.monotonic() >= deadline:
                break
        return batch

    while True:
        reading = asyncio.create_task(run_in_thread(read_batch))
        try:
            batch = await asyncio.shield(reading)
        except asyncio.CancelledError:
            await asyncio.wait([reading])  # the caller closes the files that the thread is reading
            raise
        if not batch:
            return
        for item in batch:
            yield item
