"""`run --watch`: poll a selection for sessions that are ready, and judge each batch as an ordinary run."""

import asyncio
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import islice
from typing import NamedTuple

from kitaru_jev.jev.error_mapping import is_rate_limit_error, is_transient_error
from kitaru_jev.runs.summary import RunSummary
from kitaru_jev.storage.server.client import ListedSession
from kitaru_jev.storage.server.polling import POLL_PAGE_SIZE, SessionPoller
from kitaru_jev.storage.server.retry import KITARU_ERRORS, is_unavailable

_MAX_SESSION_ERRORS = 4
_MAX_BACKOFF_SECONDS = 3600


class _Failure(NamedTuple):
    """`session_error_count` excludes transient errors, which are retried indefinitely."""

    error: str
    attempt_count: int
    session_error_count: int
    retry_at: float


@dataclass
class Watch:
    """The server stores what has been judged, so this object's state only saves requests.

    An import creates a session before it sends the nodes, so such a session must be unchanged for `debounce_seconds`.
    """

    poller: SessionPoller
    total: RunSummary
    judge: Callable[[RunSummary, Sequence[ListedSession]], Awaitable[None]]
    on_batch: Callable[[RunSummary], None]
    warn: Callable[[str], None]
    poll_interval: float = 5
    debounce_seconds: float = 10
    initial_backoff_seconds: float = 60
    _has_started: bool = False
    # Keyed by the id's integer, which takes less memory than a UUID.
    _finished_versions: dict[int, datetime] = field(default_factory=dict)
    _pending_ids: dict[uuid.UUID, None] = field(default_factory=dict)
    _ready: dict[uuid.UUID, ListedSession] = field(default_factory=dict)
    _failures: dict[uuid.UUID, _Failure] = field(default_factory=dict)

    async def run(self) -> None:
        """Poll until cancelled, or until a setup error sets `total.stopped`. `total` then includes every session."""
        was_unavailable = False
        try:
            while not self.total.stopped:
                try:
                    await self.poll_sessions()
                except KITARU_ERRORS as error:
                    if not is_unavailable(error):
                        raise
                    if not was_unavailable:
                        self.warn(f"Kitaru server {self.poller.server.address} is unavailable ({error!r}); retrying.")
                    was_unavailable = True
                else:
                    if was_unavailable:
                        self.warn("The Kitaru server is available again.")
                    was_unavailable = False
                await asyncio.sleep(0 if self.total.stopped else self.poll_interval)
        finally:
            for session_id, failure in self._failures.items():
                self.total.record_failed(str(session_id), failure.error)

    async def poll_sessions(self) -> None:
        polled_ids = list(islice(self._pending_ids, POLL_PAGE_SIZE))
        now, sessions = await self.poller.poll(polled_ids)
        for session_id in polled_ids:  # those that remain pending move to the end of the queue
            del self._pending_ids[session_id]
        for session in sessions:
            if self._finished_versions.get(session.id.int) == session.updated:
                continue
            if self._is_ready(session, now):
                self._ready[session.id] = session
            else:
                self._pending_ids[session.id] = None
        if not sessions and not self._has_started:  # a mistyped tag would otherwise look like an idle agent
            self.warn("No session matches the selection yet. `kitaru session list` lists the sessions.")
        # An empty first batch still reports a missing key or connection at once.
        if self._ready or not self._has_started:
            await self._judge_batch()

    def _is_ready(self, session: ListedSession, now: datetime) -> bool:
        may_receive_nodes = session.accepts_nodes and (now - session.updated).total_seconds() < self.debounce_seconds
        if session.in_progress or may_receive_nodes:
            return False
        return session.id not in self._failures or self._failures[session.id].retry_at <= time.monotonic()

    async def _judge_batch(self) -> None:
        """If the server becomes unavailable, `_ready` stays complete, so that the next batch adopts this one's jobs."""
        errors: dict[str | None, str] = {}
        batch = RunSummary(self.total.rubric, on_failed=errors.__setitem__)
        try:
            await self.judge(batch, sorted(self._ready.values()))
        finally:
            self.total.merge_batch(batch)
        if batch.stopped and not is_rate_limit_error(batch.stopped):
            self.total.stopped = batch.stopped
        for session in self._ready.values():
            self._record_outcome(session, errors.get(str(session.id)))
        if self._ready:
            self.on_batch(batch)
        self._ready, self._has_started = {}, True

    def _record_outcome(self, session: ListedSession, error: str | None) -> None:
        previous = self._failures.pop(session.id, _Failure("", 0, 0, 0))
        if error is not None:
            error_count = previous.session_error_count + (not is_transient_error(error))
            backoff_seconds = min(self.initial_backoff_seconds * 4**previous.attempt_count, _MAX_BACKOFF_SECONDS)
            retry_at = time.monotonic() + backoff_seconds
            self._failures[session.id] = _Failure(error, previous.attempt_count + 1, error_count, retry_at)
            if error_count < _MAX_SESSION_ERRORS:
                self._pending_ids[session.id] = None
                return
        self._pending_ids.pop(session.id, None)
        self._finished_versions[session.id.int] = session.updated
