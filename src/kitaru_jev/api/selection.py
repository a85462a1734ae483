"""The selection options that every function of the API takes, and their validation."""

import os
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime
from functools import cached_property
from io import IOBase
from pathlib import Path
from typing import Any, Self, TypedDict

from kitaru_jev.api.messages import warn
from kitaru_jev.errors import InputError
from kitaru_jev.text import format_count, parse_uuid
lazy from kitaru_jev.storage.files.params import create_rubric, load_rubric
lazy from kitaru_jev.storage.server.client import KitaruServer, SessionListing
lazy from kitaru_jev.storage.sessions.metadata import SessionMetadata
lazy from kitaru_jev.storage.sessions.selection import Selection, parse_timestamp
lazy from kitaru_jev.verdicts.rubric import Rubric

type PathLike = str | os.PathLike[str]
type ParamsInput = Mapping[str, Any] | PathLike


class SelectionOptions(TypedDict, total=False):
    """The fields of `ServerSelection`, as keyword arguments."""

    ids: Sequence[str | uuid.UUID]
    tag: str | None
    agent: str | None
    cohort: str | None
    experiment_run: str | uuid.UUID | None
    since: str | date | None
    until: str | date | None
    all: bool
    replays: bool
    server: str | None


@dataclass(frozen=True)
class ServerSelection:
    """Sessions on a Kitaru server that meet every condition. The fields are the commands' selection options."""

    ids: Sequence[str | uuid.UUID] = ()
    tag: str | None = field(default=None, kw_only=True)
    agent: str | None = field(default=None, kw_only=True)
    cohort: str | None = field(default=None, kw_only=True)
    experiment_run: str | uuid.UUID | None = field(default=None, kw_only=True)
    since: str | date | None = field(default=None, kw_only=True)
    until: str | date | None = field(default=None, kw_only=True)
    all: bool = field(default=False, kw_only=True)
    replays: bool = field(default=False, kw_only=True)
    server: str | None = field(default=None, kw_only=True, repr=False)  # the URL may hold a password

    def __post_init__(self) -> None:
        # `ids` is read several times, and an exhausted iterator would select every session.
        object.__setattr__(self, "ids", tuple(to_list(self.ids)))

    @classmethod
    def from_options(cls, source: object, options: Mapping[str, Any]) -> Self:
        """Return `source` if it is a selection, or else an empty one, updated with the keywords in `options`."""
        return replace(source if isinstance(source, cls) else cls(), **options)

    @property
    def has_conditions(self) -> bool:
        return self._has_server_conditions or self.has_file_conditions

    @property
    def has_file_conditions(self) -> bool:
        return (self.agent, self.since, self.until) != (None, None, None)

    @property
    def _has_server_conditions(self) -> bool:
        return bool(self.ids) or self.all or (self.tag, self.cohort, self.experiment_run) != (None, None, None)

    def check_source(self, has_files: bool, files_name: str) -> None:
        """Raise unless exactly one of files and the server is selected. `files_name` names the former in errors."""
        if has_files and self._has_server_conditions:
            raise InputError(
                f"Give either {files_name}, or a selection on the server: ids, --tag, --cohort, --experiment-run or "
                "--all. Only --agent, --since and --until can filter a file."
            )
        if not (has_files or self.has_conditions):
            raise InputError(
                f"Give either {files_name}, or a selection: "
                "ids, --tag, --agent, --cohort, --experiment-run, --since, --until or --all."
            )
        if not has_files:
            self.parse()  # so that an invalid id or date is reported before a missing server

    def parse(self, is_for_file: bool = False) -> Selection:
        # Sessions that were listed one by one (by id, tag, cohort or in a file) are meant, replays or not.
        is_listed = (is_for_file or (self.tag, self.cohort) != (None, None)) and self.agent is None and not self.all
        return Selection(
            [parse_session_id(session_id) for session_id in self.ids],
            self.tag,
            self.agent,
            self.cohort,
            None if self.experiment_run is None else parse_session_id(self.experiment_run),
            None if self.since is None else parse_timestamp(str(self.since), self._now),
            None if self.until is None else parse_timestamp(str(self.until), self._now, end_of_day=True),
            self.replays or is_listed or bool(self.ids or self.experiment_run),
        )

    @cached_property
    def _now(self) -> datetime:
        return datetime.now(UTC)

    async def list_sessions(self, server: KitaruServer) -> SessionListing:
        listing = await server.select_sessions(self.parse())
        _warn_about_replays(listing.replays_left_out)
        return listing

    def filter_file_sessions[Key](self, metadata: Mapping[Key, SessionMetadata]) -> set[Key]:
        """Return the keys of `metadata` that `agent`, `since` and `until` select."""
        selected, replay_count = self.parse(is_for_file=True).filter_sessions(metadata)
        _warn_about_replays(replay_count)
        return selected


def _warn_about_replays(replay_count: int) -> None:
    if replay_count:
        warn(f"Left out {format_count(replay_count, 'replay')}. Add --replays to keep replays.")


def parse_session_id(value: str | uuid.UUID) -> uuid.UUID:
    if (session_id := parse_uuid(str(value))) is None:
        raise InputError(f"{value!r} is not an id. A file of sessions goes after --sessions, and a name after --agent.")
    return session_id


def parse_params(params: ParamsInput) -> Rubric:
    if isinstance(params, str | os.PathLike):
        return load_rubric(Path(params))
    return create_rubric(dict(params) if isinstance(params, Mapping) else params)


def to_list(value: Any) -> list[Any]:
    """Return the items of an argument that takes one value, an iterable of values or None."""
    # An open file and a DataFrame iterate over lines and column names, which would be taken for paths.
    is_scalar = isinstance(value, str | bytes | Mapping | IOBase) or hasattr(value, "columns")
    return [] if value is None else [value] if is_scalar or not isinstance(value, Iterable) else list(value)


def list_paths(name: str, value: Any) -> list[PathLike]:
    """Return the paths in `value`, the argument `name`."""
    for path in (paths := to_list(value)):
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"{name} must be a path or a list of paths, not {type(path).__name__}.")
    return paths


def check_output_path(output_path: PathLike | None, *inputs: object) -> None:
    """Raise if `output_path` is the same file as one of the paths among `inputs`."""
    if output_path and Path(output_path).exists():
        for path in inputs:
            if isinstance(path, str | os.PathLike) and Path(path).exists() and Path(output_path).samefile(path):
                raise InputError(f"{output_path} is also an input of this command. Write to another file.")
