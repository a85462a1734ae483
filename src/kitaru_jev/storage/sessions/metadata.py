"""The session metadata that is used to select and pair sessions, and to describe a population."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, Self

lazy from kitaru.api_models.v1.session import SessionResponse
lazy from kitaru.api_models.v1.session_node import SessionNodeResponse
lazy from kitaru.task.evaluator import SessionView

from kitaru_jev.storage.sessions.digest import compute_session_digest, shorten_digest
from kitaru_jev.text import OrderedFields, to_single_line
lazy from kitaru_jev.importers.chat_log import PLACEHOLDER_TIMESTAMP
lazy from kitaru_jev.masking import mask
lazy from kitaru_jev.state import to_jsonable
lazy from kitaru_jev.transcript import Recording

Scalar = str | bool | int | float
_MAX_TEXT_LENGTH, _MAX_ITEM_COUNT = 200, 50


@dataclass(frozen=True, slots=True)
class SessionMetadata:
    """Any field may be unknown. `started_at` is in UTC, and falls back to the session's creation time.

    `models`, `tools` and `digest` are None until the nodes are read, because a server listing omits them.
    `newer_version` is the agent's latest version, if all versions were selected and that one has no session.
    """

    name: str | None = None
    external_id: str | None = None
    agent: str | None = None
    agent_id: str | None = None
    version: int | None = None
    version_id: str | None = None
    started_at: datetime | None = None
    models: tuple[str, ...] | None = None
    tools: tuple[str, ...] | None = None
    metadata: Mapping[str, Scalar] = field(default_factory=dict, hash=False)
    is_replay: bool = False
    newer_version: int | None = None
    digest: str | None = None

    @classmethod
    def from_view(cls, view: SessionView, redact: bool | Sequence[str] = True) -> Self:
        """Return masked metadata. Only a `NamedSession` provides `agent`, `version` and `newer_version`."""
        agent, version = getattr(view, "agent_name", None), getattr(view, "agent_version", None)
        models, tools = list_models(view.nodes), list_tools(view.nodes)
        metadata = cls.from_session_unmasked(view.session, agent, version)
        # The content of a session in progress is not final, so it identifies nothing.
        digest = None if view.session.status == "in_progress" else compute_session_digest(view)
        newer_version = getattr(view, "newer_version", None)
        metadata = replace(metadata, models=models, tools=tools, newer_version=newer_version, digest=digest)
        return metadata.mask(redact, Recording.from_view(view).list_payloads())

    @classmethod
    def from_session_unmasked(cls, session: SessionResponse, agent: str | None, version: int | None) -> Self:
        """Call `mask` on the result before storing or displaying it."""
        is_from_server = session.created != PLACEHOLDER_TIMESTAMP
        started_at = session.started_at or (session.created if is_from_server else None)
        return cls(
            name=session.name,
            external_id=session.external_id,
            agent=agent,
            agent_id=str(session.agent_id) if is_from_server else None,
            version=version,
            version_id=str(session.agent_version_id) if session.agent_version_id else None,
            started_at=started_at and to_utc(started_at),
            metadata={key: value for key, value in session.metadata.items() if isinstance(value, Scalar)},
            is_replay=session.origin == "replay",
        )

    def mask(self, redact: bool | Sequence[str], context: object = None) -> Self:
        """Mask the recorded fields before truncating them, because a truncated credential is not recognised."""
        keys = "name", "external_id", "models", "tools", "metadata"
        masked = mask(OrderedFields({key: to_jsonable(getattr(self, key)) for key in keys}), redact, context)
        has_credential = masked.credentials or masked.has_unsent_credential
        digest = shorten_digest(self.digest) if self.digest and has_credential else self.digest
        return replace(self, digest=digest, **{key: _truncate_value(value) for key, value in masked.value.items()})

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that are set, as JSON data."""
        values = {name: getattr(self, name) for name in self.__dataclass_fields__} | {
            "started_at": self.started_at and self.started_at.isoformat(),
            "metadata": dict(self.metadata) or None,
            "is_replay": self.is_replay or None,
        }
        return {name: value for name, value in values.items() if value is not None}


def format_session_id(session_id: object, external_id: str | None) -> str:
    """Add the masked `external_id`, by which a user finds a chat or a trace in its file."""
    is_distinct = external_id and external_id != str(session_id)
    return to_single_line(f"{session_id} (id {external_id})" if is_distinct else str(session_id))


def list_models(nodes: Sequence[SessionNodeResponse]) -> tuple[str, ...]:
    return tuple(sorted(filter(None, {node.model or node.requested_model for node in nodes})))


def list_tools(nodes: Sequence[SessionNodeResponse]) -> tuple[str, ...]:
    return tuple(sorted(filter(None, {node.tool_name or node.name for node in nodes if node.node_type == "tool_call"})))


def to_utc(timestamp: datetime) -> datetime:
    """A naive `timestamp` is taken as UTC, so that the result does not depend on the machine's time zone."""
    return timestamp.astimezone(UTC) if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)


def _truncate_value(value: Any) -> Any:
    if isinstance(value, dict):
        return {_truncate_value(key): _truncate_value(value[key]) for key in list(value)[:_MAX_ITEM_COUNT]}
    if isinstance(value, list):
        return tuple(map(_truncate_value, value[:_MAX_ITEM_COUNT]))
    if isinstance(value, str) and len(value) > _MAX_TEXT_LENGTH:
        # Sessions are paired by these values, so the digest distinguishes strings with a common prefix.
        return f"{value[: _MAX_TEXT_LENGTH - 13]}…{hashlib.sha256(value.encode()).hexdigest()[:12]}"
    return value
