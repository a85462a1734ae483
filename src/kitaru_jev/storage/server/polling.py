"""Poll a growing selection of sessions, with a number of requests that does not depend on its size.

Kitaru cannot list changes, such as a session that ended or was tagged. Each poll therefore reads the newest sessions,
the pending ones, and one page of a cyclic scan that eventually reaches every session.
"""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from email.utils import parsedate_to_datetime
from typing import Any

from kitaru.api_models.v1.base import Page
from kitaru.api_models.v1.filter import FilterCondition, FilterOp
from kitaru.api_models.v1.session import SessionListParams

from kitaru_jev.storage.server.client import AgentInfo, KitaruServer, ListedSession, build_and_filter
from kitaru_jev.storage.sessions.selection import Selection, split_version

POLL_PAGE_SIZE = 100


@dataclass
class SessionPoller:
    """`@latest` selects the version that is the latest at the first poll, and every later version."""

    server: KitaruServer
    selection: Selection
    # `created` is set before a session's transaction commits. The cyclic scan finds one that takes longer than this.
    overlap: timedelta = timedelta(seconds=30)
    _conditions: list[Any] | None = None
    _min_version: int = 0
    _last_poll_at: datetime | None = None
    _scan_cursor: str | None = None
    _agents: dict[uuid.UUID, AgentInfo] = field(default_factory=dict)
    # A deleted agent's versions never resolve, so each version id is looked up only once.
    _seen_version_ids: set[uuid.UUID | None] = field(default_factory=lambda: {None})

    async def poll(self, pending_ids: Sequence[uuid.UUID]) -> tuple[datetime, list[ListedSession]]:
        """Return the server's time and the current state of some sessions. The first poll returns all of them."""
        now = parsedate_to_datetime((await self.server.client.request("GET", "/api/v1/info")).headers["date"])
        if self._conditions is None:
            self._conditions = await self._resolve_selection()
        sessions = await self._list_new_sessions()
        if pending_ids:
            condition = FilterCondition(field="id", op=FilterOp.IN, value=list(map(str, pending_ids)))
            sessions += await self._filter_page(await self._fetch_page(None, condition))
        page = await self._fetch_page(self._scan_cursor)
        sessions += await self._filter_page(page)
        self._last_poll_at, self._scan_cursor = now, page.next_cursor
        return now, sessions

    async def _resolve_selection(self) -> list[Any]:
        name, version = split_version(self.selection.agent or "")
        if version != "latest":
            return await self.server.build_conditions(self.selection)
        agent = await self.server.get_agent(await self.server.get_agent_id(name))
        if agent.latest_version:
            await self.server.build_conditions(self.selection)  # raises if that version was deleted
        self._min_version = agent.latest_version or 1
        return await self.server.build_conditions(replace(self.selection, agent=name))

    async def _list_new_sessions(self) -> list[ListedSession]:
        """Page backwards to the previous poll. `created` has no index, so a filter on it would scan the table."""
        sessions, cursor = [], None
        while True:
            page = await self._fetch_page(cursor)
            sessions += await self._filter_page(page)
            cursor = page.next_cursor
            if not cursor or (self._last_poll_at and page.items[-1].created < self._last_poll_at - self.overlap):
                return sessions

    async def _fetch_page(self, cursor: str | None, *extra_conditions: FilterCondition) -> Page[Any]:
        conditions = build_and_filter(*self._conditions or (), *extra_conditions)
        params = SessionListParams(filter=conditions, size=POLL_PAGE_SIZE, cursor=cursor)
        return await self.server.client.sessions.list(params)

    async def _filter_page(self, page: Page[Any]) -> list[ListedSession]:
        selection, sessions = replace(self.selection, agent=None), []
        for response in page.items:
            agent = self._agents.get(response.agent_id)
            if not agent or response.agent_version_id not in self._seen_version_ids:
                agent = self._agents[response.agent_id] = await self.server.get_agent(response.agent_id)
                self._seen_version_ids |= {response.agent_version_id, *agent.version_by_id}
            session = ListedSession.from_response(response, agent)
            metadata = session.unmasked_metadata
            if selection.matches(metadata) and (metadata.version or 0) >= self._min_version:
                sessions.append(session)
        return sessions
