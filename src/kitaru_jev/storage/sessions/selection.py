"""The filters that select sessions, and their evaluation against session metadata."""

import re
import uuid
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta
from typing import Self

from kitaru_jev.errors import InputError
from kitaru_jev.storage.sessions.metadata import SessionMetadata, to_utc
from kitaru_jev.text import parse_uuid

_AGE_UNITS = {"m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


class NoSessionsError(InputError):
    """The requested sessions do not exist, as when a candidate version has recorded none."""


@dataclass(frozen=True)
class Selection:
    """Sessions that match every field that is set. `since` is inclusive, and `until` is exclusive."""

    ids: Sequence[uuid.UUID] = ()
    tag: str | None = None
    agent: str | None = None
    cohort: str | None = None
    experiment_run: uuid.UUID | None = None
    since: datetime | None = None
    until: datetime | None = None
    replays: bool = True

    def __post_init__(self) -> None:
        if self.since and self.until and self.since >= self.until:
            raise InputError(f"--since ({self.since:%F %T} UTC) is not before --until ({self.until:%F %T} UTC).")

    @property
    def has_version_number(self) -> bool:
        """Whether `agent` is NAME@NUMBER, which deliberately excludes newer versions."""
        return isinstance(split_version(self.agent or "")[1], int)

    def filter_sessions[K](self, sessions: Mapping[K, SessionMetadata]) -> tuple[set[K], int]:
        """Return the keys of the matching `sessions` of a file, and the number of excluded replays."""
        selection = replace(self, replays=True)._resolve_latest(sessions.values())
        matching_keys = {key for key, metadata in sessions.items() if selection.matches(metadata)}
        selected_keys = {key for key in matching_keys if self.replays or not sessions[key].is_replay}
        if not selected_keys:
            hint = " Only replays match: add --replays." if matching_keys else ""
            raise NoSessionsError(f"No session in the file matches the selection.{hint}")
        return selected_keys, len(matching_keys) - len(selected_keys)

    def _resolve_latest(self, population: Iterable[SessionMetadata]) -> Self:
        """Replace `@latest` with the agent's highest version in `population`."""
        name, version = split_version(self.agent or "")
        if version != "latest":
            return self
        any_version = Selection(agent=name, replays=self.replays)
        latest = max((_get_version(metadata) or 0 for metadata in filter(any_version.matches, population)), default=0)
        if not latest:
            raise NoSessionsError(f"No session in the file has a version of the agent {name!r}.")
        return replace(self, agent=f"{name}@{latest}")

    def matches(self, metadata: SessionMetadata) -> bool:
        """Apply `agent` (after `_resolve_latest`), `since`, `until` and `replays`. The other fields need a server."""
        is_included = self.replays or not metadata.is_replay
        return self._has_agent(metadata) and self._is_in_time_range(metadata) and is_included

    def _has_agent(self, metadata: SessionMetadata) -> bool:
        if self.agent is None:
            return True
        name, version = split_version(self.agent)
        agent_id = parse_uuid(name)
        expected, actual = (str(agent_id), metadata.agent_id) if agent_id else (name, metadata.agent)
        if actual is None:
            raise _build_missing_field_error("--agent", "agent")
        return actual == expected and (version is None or version == _get_version(metadata))

    def _is_in_time_range(self, metadata: SessionMetadata) -> bool:
        if not (self.since or self.until):
            return True
        if (started_at := metadata.started_at) is None:
            raise _build_missing_field_error("--since" if self.since else "--until", "start time")
        return (not self.since or self.since <= started_at) and (not self.until or started_at < self.until)


def split_version(reference: str) -> tuple[str, int | str | None]:
    """Parse NAME, NAME@NUMBER or NAME@latest."""
    if "@" not in reference:
        return reference, None
    name, _, version = reference.rpartition("@")
    if not (name and re.fullmatch(r"latest|[0-9]{1,9}", version)):
        raise InputError(f"{reference!r} is not NAME@VERSION. Use Kitaru's version number, or `latest`.")
    return name, version if version == "latest" else int(version)


def parse_timestamp(text: str, now: datetime, end_of_day: bool = False) -> datetime:
    """Parse an age relative to `now`, a date or a time. With `end_of_day`, a date means the following midnight."""
    text = text.strip()
    with suppress(ValueError, OverflowError):
        if age := re.fullmatch(r"([0-9]+)([mhdw])", text):
            return now - timedelta(**{_AGE_UNITS[age[2]]: int(age[1])})
        timestamp = datetime.fromisoformat(text)
        with suppress(ValueError):  # `text` has a time
            if end_of_day and date.fromisoformat(text):
                timestamp += timedelta(days=1)
        return to_utc(timestamp)
    raise InputError(
        f"{text!r} is not a date (2026-03-01), a time (2026-03-01T09:30, 2026-03-01T09:30+01:00) "
        "or an age (30m, 24h, 7d, 2w)."
    )


def _get_version(metadata: SessionMetadata) -> int | None:
    if metadata.version is None and metadata.version_id:
        raise _build_missing_field_error("--agent", "version")
    return metadata.version


def _build_missing_field_error(option: str, field: str) -> InputError:
    return InputError(
        f"Cannot apply {option}: the file does not name every session's {field}. "
        "Select on the server, or write the file again from the server with `kitaru-jev export` or `kitaru-jev run`."
    )
