"""Select sessions on a Kitaru server, and list their evaluations, annotations and replays."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from copy import replace
from datetime import datetime
from itertools import batched
from typing import Any, NamedTuple, Self

import httpx
from kitaru.api_models.v1.agent import AgentListParams
from kitaru.api_models.v1.annotation import AnnotationListParams, AnnotationResponse
from kitaru.api_models.v1.cohort import CohortListParams
from kitaru.api_models.v1.evaluation import EvaluationListParams, EvaluationResponse
from kitaru.api_models.v1.filter import AndFilter, FilterableListParams, FilterCondition, FilterOp
from kitaru.api_models.v1.replay import ReplayListParams, ReplayResponse
from kitaru.api_models.v1.session import SessionListParams, SessionResponse, SessionStatus
from kitaru.client.dashboard_urls import get_dashboard_base_url
from kitaru.client.exceptions import APIError, KitaruClientError, NotFoundError

from kitaru_jev.concurrency import map_concurrently, run_sync
from kitaru_jev.errors import InputError, ServerError
from kitaru_jev.storage.server.retry import RetryingKitaruClient
from kitaru_jev.storage.sessions.metadata import SessionMetadata
from kitaru_jev.storage.sessions.selection import NoSessionsError, Selection, split_version
from kitaru_jev.text import parse_uuid

PAGE_SIZE = 1000
_MAX_IDS_PER_FILTER = 100
_MAX_CONCURRENT_LISTINGS = 4


class AgentInfo(NamedTuple):
    name: str
    version_by_id: Mapping[uuid.UUID | None, int]
    # The number of the version that was registered last, even if it was deleted, or 0.
    latest_version: int = 0


class ListedSession(NamedTuple):
    """A session without its nodes. Only an imported session `accepts_nodes` after it has ended."""

    id: uuid.UUID
    agent_id: uuid.UUID
    in_progress: bool
    is_replay: bool
    updated: datetime
    unmasked_metadata: SessionMetadata
    accepts_nodes: bool = False

    @classmethod
    def from_response(cls, session: SessionResponse, agent: AgentInfo) -> Self:
        version = agent.version_by_id.get(session.agent_version_id)
        metadata = SessionMetadata.from_session_unmasked(session, agent.name, version)
        in_progress = session.status == SessionStatus.IN_PROGRESS
        imported = session.origin == "imported" or session.imported_from is not None
        return cls(session.id, session.agent_id, in_progress, metadata.is_replay, session.updated, metadata, imported)

    def is_judged_by(self, row: EvaluationResponse) -> bool:
        """Return whether `row` was judged after the last change to this session. Tags and annotations are no change."""
        if self.accepts_nodes and row.task_id and row.task_id.version == 7:
            # Nodes may have arrived during the request. A UUIDv7 starts with its creation time in milliseconds.
            return row.task_id.int >> 80 >= int(self.updated.timestamp() * 1000)
        return row.created >= self.updated

    def get_masked_metadata(self, redact: bool | Sequence[str] = True) -> SessionMetadata:
        """`models` and `tools` are None, because they come from the nodes: see `SessionMetadata.from_view`."""
        return self.unmasked_metadata.mask(redact)


class SessionListing(list[ListedSession]):
    """The sessions of a selection, oldest first."""

    replays_left_out = 0


class KitaruServer:
    """A connection to the server at `url`, which defaults to KITARU_API_URL, then to the URL of `kitaru login`.

    Use `with` and `run` in synchronous code, or `async with` and `call` within one event loop.
    """

    def __init__(self, url: str | None = None) -> None:
        self.url = url or None

    def __enter__(self) -> Self:
        try:
            self.client = RetryingKitaruClient(self.url)
        except RuntimeError:
            raise InputError("No Kitaru server is set. Run `kitaru login`, set KITARU_API_URL or --server.") from None
        except httpx.InvalidURL as error:
            raise InputError(f"Kitaru's address is not valid: {error}. Check --server or KITARU_API_URL.") from None
        return self

    def __exit__(self, *exc_info: object) -> None:
        run_sync(self.client.close())

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exc_info: object) -> None:
        await self.client.close()

    @property
    def address(self) -> str:
        return self.client.address

    def run[T](self, operation: Awaitable[T]) -> T:
        return run_sync(self.call(operation))

    async def call[T](self, operation: Awaitable[T]) -> T:
        """Await `operation`, and translate the errors of Kitaru's client to `InputError` or `ServerError`."""
        try:
            return await operation
        except KitaruClientError as error:
            status_code = error.status_code if isinstance(error, APIError) else None
            error_type = InputError if status_code in (400, 404, 422) else ServerError
            hint = " Run `kitaru login`, or set KITARU_API_KEY." if status_code in (401, 403) else ""
            raise error_type(f"Kitaru returned {str(error).rstrip('.')}.{hint}") from None
        except httpx.TransportError as error:
            setting = "--server" if self.url else "KITARU_API_URL"
            raise ServerError(f"Kitaru cannot be reached at {self.address} ({error!r}). Check {setting}.") from None

    async def get_dashboard_url(self) -> str | None:
        return get_dashboard_base_url(await self.client.info.get(), self.address)

    async def get_agent_id(self, reference: str) -> uuid.UUID:
        return await _resolve_id("agent", reference, self.client.agents, AgentListParams)

    async def get_agent(self, agent_id: uuid.UUID) -> AgentInfo:
        """A deleted agent, whose sessions remain, has its id as its name, and no versions."""
        try:
            agent = await self.client.agents.get(agent_id)
        except NotFoundError:
            return AgentInfo(str(agent_id), {})
        version_by_id: dict[uuid.UUID | None, int] = {
            each.id: each.version async for each in self.client.agents.iter_versions(agent_id)
        }
        return AgentInfo(agent.name, version_by_id, agent.latest_version)

    async def group_by_agent(self, ids: Sequence[uuid.UUID]) -> dict[uuid.UUID, list[uuid.UUID]]:
        """Group the session `ids` by agent id, in order. Raise `InputError` if one is not on the server."""
        sessions = await _list_by_ids(self.client.sessions.iter, SessionListParams, "id", ids)
        agent_ids = {session.id: session.agent_id for session in sessions}
        if missing_ids := [session_id for session_id in ids if session_id not in agent_ids]:
            raise InputError(
                f"Kitaru at {self.address} lacks {len(missing_ids):,} of the {len(ids):,} sessions, such as "
                f"{missing_ids[0]}. Pass their server as --server, or import and evaluate them on this one."
            )
        groups: dict[uuid.UUID, list[uuid.UUID]] = {}
        for session_id in ids:
            groups.setdefault(agent_ids[session_id], []).append(session_id)
        return groups

    async def select_sessions(self, selection: Selection) -> SessionListing:
        conditions = await self.build_conditions(selection)
        time_range = Selection(since=selection.since, until=selection.until)
        agents: dict[uuid.UUID, asyncio.Task[AgentInfo]] = {}

        async def iter_matches(params: SessionListParams) -> AsyncIterator[ListedSession]:
            params.filter = build_and_filter(*conditions, *filter(None, [params.filter]))
            async for response in self.client.sessions.iter(params):
                if response.agent_id not in agents:
                    agents[response.agent_id] = asyncio.create_task(self.get_agent(response.agent_id))
                session = ListedSession.from_response(response, await agents[response.agent_id])
                if time_range.matches(session.unmasked_metadata):
                    yield session

        if selection.ids:
            matches = await _list_by_ids(iter_matches, SessionListParams, "id", selection.ids)
        else:
            # Replays are listed first, so that one which starts between the two requests is not missing from both.
            matches = await self._list_unrecorded_replays(selection.experiment_run) if selection.experiment_run else []
            matches += [session async for session in iter_matches(SessionListParams(size=PAGE_SIZE))]
        if missing_ids := set(selection.ids).difference(session.id for session in matches):
            raise InputError(f"Session {min(missing_ids)} is not on the server, or does not match the other filters.")
        selected = sorted(session for session in matches if selection.replays or not session.is_replay)
        if not selected:
            hint = "Only replays match: add --replays." if matches else "List the sessions with `kitaru session list`."
            raise NoSessionsError(f"No session matches the selection. {hint}")
        if version := await self._find_newer_version(selection, selected):
            selected = [
                session._replace(unmasked_metadata=replace(session.unmasked_metadata, newer_version=version))
                for session in selected
            ]
        listing = SessionListing(selected)
        listing.replays_left_out = len(matches) - len(selected)
        return listing

    async def build_conditions(self, selection: Selection) -> list[Any]:
        """Return the filter conditions for `selection`, except for its `ids` and `replays`."""
        conditions: list[Any] = [build_equals_filter("tag", selection.tag)] if selection.tag is not None else []
        if selection.agent is not None:
            name, version = split_version(selection.agent)
            agent_id = await self.get_agent_id(name)
            conditions.append(build_equals_filter("agent_id", agent_id))
            if version is not None:
                version_id = await _resolve_version_id("agent", selection.agent, self.client.agents, agent_id)
                conditions.append(build_equals_filter("agent_version_id", version_id))
        if selection.cohort is not None:
            if not (cohort_version_id := parse_uuid(selection.cohort)):
                cohorts = self.client.cohorts
                cohort_id = await _resolve_id("cohort", split_version(selection.cohort)[0], cohorts, CohortListParams)
                cohort_version_id = await _resolve_version_id("cohort", selection.cohort, cohorts, cohort_id)
            conditions.append(build_equals_filter("cohort_version_id", cohort_version_id))
        if selection.experiment_run is not None:
            conditions.append(build_equals_filter("experiment_run_id", selection.experiment_run))
        for operator, timestamp in ((FilterOp.GE, selection.since), (FilterOp.LT, selection.until)):
            if timestamp:
                # A prefilter only: `Selection.matches` decides which of the two timestamps applies.
                bound = {"op": operator, "value": timestamp.isoformat()}
                conditions.append({"or": [{"field": field, **bound} for field in ("started_at", "created")]})
        return conditions

    async def list_evaluations(self, ids: Sequence[uuid.UUID], field: str = "session_id") -> list[EvaluationResponse]:
        """Return the rows whose `field` is in `ids`, oldest first."""
        rows = await _list_by_ids(self.client.evaluations.iter, EvaluationListParams, field, ids)
        return sorted(rows, key=lambda row: (row.created, row.id))

    async def list_existing_ids(self, ids: Sequence[uuid.UUID]) -> list[uuid.UUID]:
        return [session.id for session in await _list_by_ids(self.client.sessions.iter, SessionListParams, "id", ids)]

    async def list_annotations(self, ids: Sequence[uuid.UUID]) -> list[AnnotationResponse]:
        return await _list_by_ids(self.client.annotations.iter, AnnotationListParams, "session_id", ids)

    async def list_replays(self, field: str, ids: Sequence[uuid.UUID]) -> list[ReplayResponse]:
        return await _list_by_ids(self.client.replays.iter, ReplayListParams, field, ids)

    async def _find_newer_version(self, selection: Selection, sessions: Sequence[ListedSession]) -> int | None:
        """Return the agent's latest version, if `selection` covers it and all `sessions` are of older versions."""
        if selection.agent is None or selection.has_version_number or selection.ids or selection.cohort:
            return None
        agents, agent_id, until = self.client.agents, sessions[0].agent_id, selection.until
        is_covered = {each.version: not until or each.created < until async for each in agents.iter_versions(agent_id)}
        latest = max((number for number in is_covered if is_covered[number]), default=0)
        if is_covered and all(is_covered.values()):  # a deleted version has no creation time, so it may be covered
            latest = (await agents.get(agent_id)).latest_version
        return latest if 0 < max(session.unmasked_metadata.version or 0 for session in sessions) < latest else None

    async def _list_unrecorded_replays(self, run_id: uuid.UUID) -> list[ListedSession]:
        """Return a placeholder for each pending or crashed replay, so that a gate counts it as not evaluated."""
        run = await self.client.experiment_runs.get(run_id)
        version = await self.client.agent_versions.get(run.agent_version_id)
        metadata = SessionMetadata(
            agent=(await self.client.agents.get(version.agent_id)).name,
            agent_id=str(version.agent_id),
            version=version.version,
            version_id=str(version.id),
            started_at=run.created,
            is_replay=True,
        )
        return [
            ListedSession(replay.id, version.agent_id, True, True, replay.updated, metadata)
            for replay in await self.list_replays("experiment_run_id", [run_id])
            if not replay.result_session_id
        ]


def build_equals_filter(field: str, value: object) -> FilterCondition:
    return FilterCondition(field=field, op=FilterOp.EQ, value=str(value))


def build_and_filter(*conditions: Any) -> AndFilter | None:
    return AndFilter.model_validate({"and": list(conditions)}) if conditions else None


async def _resolve_id(kind: str, reference: str, resource: Any, params_type: type[FilterableListParams]) -> uuid.UUID:
    if resource_id := parse_uuid(reference):
        return resource_id
    params = params_type(filter=build_equals_filter("name", reference))
    ids: list[uuid.UUID] = [item.id async for item in resource.iter(params)]
    if len(ids) != 1:
        raise InputError(f"{len(ids)} {kind}s are named {reference!r}. See `kitaru {kind} list`.")
    return ids[0]


async def _resolve_version_id(kind: str, reference: str, resource: Any, resource_id: uuid.UUID) -> uuid.UUID:
    ids: dict[int, uuid.UUID] = {version.version: version.id async for version in resource.iter_versions(resource_id)}
    requested = split_version(reference)[1]
    number = requested if isinstance(requested, int) else (await resource.get(resource_id)).latest_version
    if number not in ids:
        cause = f": version {number} was deleted" if number and number != requested else ""
        raise NoSessionsError(f"There is no {kind} version {reference!r}{cause}. Available versions: {sorted(ids)}.")
    return ids[number]


async def _list_by_ids[P: FilterableListParams, T](
    iter_items: Callable[[P], AsyncIterator[T]], params_type: type[P], field: str, ids: Iterable[uuid.UUID]
) -> list[T]:
    async def list_batch(batch: Sequence[str]) -> list[T]:
        condition = FilterCondition(field=field, op=FilterOp.IN, value=list(batch))
        return [item async for item in iter_items(params_type(filter=condition, size=PAGE_SIZE))]

    batches = batched(sorted(set(map(str, ids))), _MAX_IDS_PER_FILTER, strict=False)
    return [item for items in await map_concurrently(list_batch, batches, _MAX_CONCURRENT_LISTINGS) for item in items]
