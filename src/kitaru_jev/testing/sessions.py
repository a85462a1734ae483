"""Build synthetic sessions, and record them on a Kitaru server."""

import asyncio
import uuid
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from itertools import batched
from typing import Any

from kitaru.api_models.v1.agent import AgentCreateRequest
from kitaru.api_models.v1.session import SessionCreateRequest, SessionStatus, SessionUpdateRequest
from kitaru.api_models.v1.session_node import SessionNodeBatchRequest, SessionNodeCreateRequest
from kitaru.client import KitaruAPIClient
from kitaru.task.evaluator import SessionView

_START_TIME = datetime(2026, 1, 5, 9, tzinfo=UTC)
_NODES_PER_BATCH = 500
_MAX_CONCURRENT_SESSIONS = 4


def make_session(inputs: Any, outputs: Any, nodes: Sequence[Mapping[str, Any]] = (), **fields: Any) -> SessionView:
    """Build a session. Each of `nodes` holds Kitaru node fields; a node with a `tool_name` is a tool call."""
    session_id = fields.pop("id", None) or uuid.uuid4()
    session = {
        "id": session_id,
        "owner_id": uuid.UUID(int=0),
        "agent_id": uuid.UUID(int=0),
        "created": _START_TIME,
        "updated": _START_TIME,
        "number": 1,
        "origin": "recorded",
        "status": "failed" if fields.get("error") else "completed",
        "metadata": {},
        "llm_call_count": 0,
        "tool_call_count": 0,
        "inputs": inputs,
        "outputs": outputs,
    }
    full_nodes = [
        {
            "id": uuid.UUID(int=index),
            "session_id": session_id,
            "external_id": str(index),
            "node_type": "tool_call" if "tool_name" in node else "llm_call",
            "name": node.get("tool_name") or "model",
            "status": "failed" if node.get("error") else "completed",
            "started_at": _START_TIME + timedelta(seconds=index),
            "links": [],
            "metadata": {},
            **node,
        }
        for index, node in enumerate(nodes)
    ]
    return SessionView.model_validate({"session": session | fields, "nodes": full_nodes})


async def record_sessions(client: KitaruAPIClient, agent: str, sessions: Iterable[SessionView]) -> list[uuid.UUID]:
    """Create an agent named `agent` and record copies of `sessions` under it. Return their new ids, in order."""
    agent_id = (await client.agents.create(AgentCreateRequest(name=agent))).id
    return await record_version_sessions(client, agent_id, None, sessions)


async def record_version_sessions(
    client: KitaruAPIClient, agent_id: uuid.UUID, version_id: uuid.UUID | None, sessions: Iterable[SessionView]
) -> list[uuid.UUID]:
    """Record copies of `sessions` under the existing agent `agent_id`, and under `version_id` unless it is None."""
    semaphore = asyncio.Semaphore(_MAX_CONCURRENT_SESSIONS)
    copied_fields = set(SessionCreateRequest.model_fields) - {"external_id", "imported_from"}
    overrides = {"agent_id": agent_id, "agent_version_id": version_id, "origin": "recorded", "status": "in_progress"}

    async def record_session(view: SessionView) -> uuid.UUID:
        request = SessionCreateRequest.model_validate(view.session.model_dump(include=copied_fields) | overrides)
        nodes = [node.model_dump(include=set(SessionNodeCreateRequest.model_fields)) for node in view.nodes]
        async with semaphore:
            session_id = (await client.sessions.create(request)).id
            for batch in batched(nodes, _NODES_PER_BATCH, strict=False):
                await client.sessions.ingest_nodes(session_id, SessionNodeBatchRequest.model_validate({"nodes": batch}))
            if view.session.status != SessionStatus.IN_PROGRESS:
                await client.sessions.update(session_id, SessionUpdateRequest(status=view.session.status))
        return session_id

    return await asyncio.gather(*map(record_session, sessions))
