"""The origin of each session, and which version of each agent is the release candidate."""

import json
import uuid
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple, Self

from kitaru_jev.storage.sessions.metadata import SessionMetadata


class AgentVersion(NamedTuple):
    """A session read from a file may have only `agent_id` and `id`."""

    agent: str | None = None
    agent_id: str | None = None
    number: int | None = None
    id: str | None = None

    @property
    def agent_key(self) -> str | None:
        return self.agent_id or self.agent

    @property
    def key(self) -> tuple[str | None, str | int | None]:
        """An identity that is the same with and without `agent` and `number`."""
        return self.agent_key, self.id or self.number

    @property
    def is_known(self) -> bool:
        return self.id is not None or self.number is not None


class SessionOrigin(NamedTuple):
    """The subset of `SessionMetadata` that an analysis retains, since there may be 100,000s of sessions."""

    version: AgentVersion = AgentVersion()
    started_at: datetime | None = None
    pair_key: str | None = None
    newer_version: int | None = None
    # Unmasked when loaded from a server: display it through `QuestionResults.get_session_name`.
    name: str | None = None
    # The models, tools or metadata value that `--by` slices on, if recorded. Unmasked, like `name`.
    values: tuple[str, ...] | None = None
    external_id: str | None = None
    # None for rows of earlier releases, and for rows on a server until `load_digests` has fetched it.
    digest: str | None = None

    @classmethod
    def from_metadata(cls, session: SessionMetadata, pair_by: str | None, by: str | None = None) -> Self:
        if pair_by is None:
            value = None
        elif pair_by.startswith("metadata."):
            value = session.metadata.get(pair_by.removeprefix("metadata."))
        else:
            value = getattr(session, pair_by)
        version = _intern_version(session.agent, session.agent_id, session.version, session.version_id)
        pair_key, values = None if value in (None, "") else str(value), _get_slice_values(session, by)
        identity = session.external_id, session.digest
        return cls(version, session.started_at, pair_key, session.newer_version, session.name, values, *identity)


UNKNOWN_ORIGIN = SessionOrigin()
_intern_version = lru_cache(maxsize=1024)(AgentVersion)


@dataclass
class Population:
    """The sessions behind a set of results. All of its questions share one instance."""

    origins: dict[str, SessionOrigin] = field(default_factory=dict)
    # The sessions that the selection excluded: those of a file, or the labelled ones on a server.
    deselected: set[str] = field(default_factory=set)
    replays_left_out: int = 0
    # Whether the selection has a version number, in which case newer versions are not expected.
    has_version_number: bool = False
    # For each session, one bit per results file that has it. Empty for a single source.
    source_masks: dict[str, int] = field(default_factory=dict)
    # Whether the rows came from a server, and its dashboard answers were neither read nor declined.
    has_unread_answers: bool = False

    def get_origin(self, session_id: str) -> SessionOrigin:
        return self.origins.get(session_id, UNKNOWN_ORIGIN)

    def find_newest_versions(self, session_ids: list[str]) -> dict[AgentVersion, set[str]]:
        """If `session_ids` span versions, return those of each possibly newest one, which must pass a gate alone."""
        records = merge_version_records(self.get_origin(session_id).version for session_id in session_ids)
        if len(set(records.values())) < 2 or not any(version.is_known for version in records):
            return {}
        ids_by_version: defaultdict[AgentVersion, set[str]] = defaultdict(set)
        starts_by_agent: defaultdict[str | None, dict[AgentVersion, list[datetime]]] = defaultdict(dict)
        for session_id in session_ids:
            origin = self.get_origin(session_id)
            version = records[origin.version]
            ids_by_version[version].add(session_id)
            start_times = starts_by_agent[version.agent_key].setdefault(version, [])
            if origin.started_at:
                start_times.append(origin.started_at)
        newest = (version for starts in starts_by_agent.values() for version in _drop_older_versions(starts))
        return {version: ids_by_version[version] for version in newest}

    def find_absent_versions(self, session_ids: Iterable[str]) -> list[AgentVersion]:
        """Return the newest versions with none of `session_ids`, so that an older one cannot pass a gate for them."""
        if self.has_version_number:
            return []
        recorded = {(origin.version, origin.newer_version) for id_ in session_ids if (origin := self.origins.get(id_))}
        newest: dict[str | None, AgentVersion] = {}
        for version, newer_number in sorted(recorded, key=lambda pair: (pair[1] or 0, pair[0].agent_key or "")):
            if newer_number:
                newest[version.agent_key] = version._replace(number=newer_number, id=None)
        for version, _ in recorded:
            if (expected := newest.get(version.agent_key)) and (version.number or 0) >= (expected.number or 0):
                del newest[version.agent_key]
        return list(newest.values())


def merge_version_records(versions: Iterable[AgentVersion]) -> dict[AgentVersion, AgentVersion]:
    """Map each of `versions` to the most complete record with the same `key`."""
    distinct = sorted(dict.fromkeys(versions), key=lambda version: -version.count(None))
    by_key = {version.key: version for version in distinct}
    return {version: by_key[version.key] for version in distinct}


def _drop_older_versions(starts: Mapping[AgentVersion, list[datetime]]) -> list[AgentVersion]:
    """Keep one agent's unknown version, and each version that is newest by number, start times or id."""
    max_number = max((version.number or 0 for version in starts), default=0)
    candidates = [version for version in starts if version.is_known and version.number in (None, max_number)]
    orders: list[list[float]] = []
    if all(starts[version] for version in candidates):
        orders += [[bound(starts[version]).timestamp() for version in candidates] for bound in (min, max)]
    if all(timestamps := [_get_id_timestamp(version) for version in candidates]):
        orders.append([*timestamps])
    newest = [version for i, version in enumerate(candidates) if not orders or any(o[i] == max(o) for o in orders)]
    return [version for version in starts if not version.is_known or version in newest]


def _get_id_timestamp(version: AgentVersion) -> int:
    """Return the timestamp of a UUIDv7 `id`, as Kitaru generates, or 0 for any other."""
    with suppress(ValueError):
        if (version_id := uuid.UUID(version.id or "")).version == 7:
            return version_id.time
    return 0


def _get_slice_values(session: SessionMetadata, by: str | None) -> tuple[str, ...] | None:
    if by and by.startswith("metadata."):
        value = session.metadata.get(by.removeprefix("metadata."), "")
        # A number must format the same whether or not it passed through PostgreSQL.
        value = int(value) if isinstance(value, float) and value.is_integer() else value
        text = value if isinstance(value, str) else json.dumps(value)
        return _intern_values((text,) if text.strip() else ())
    return _intern_values(session.models if by == "model" else session.tools) if by in ("model", "tool") else None


@lru_cache(maxsize=1024)
def _intern_values(values: tuple[str, ...] | None) -> tuple[str, ...] | None:
    return values
