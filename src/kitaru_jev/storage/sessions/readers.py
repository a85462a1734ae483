"""Read sessions from JSON lines files, decoded records or a Kitaru server, and detect a record's format."""

import json
import math
import re
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import batched, islice
from pathlib import Path
from typing import Any, NamedTuple, Self

from kitaru.api_models.v1.session_node import SessionWithNodesResponse
from kitaru.client.exceptions import NotFoundError
from kitaru.task.evaluator import SessionView
from pydantic import BaseModel, Field, ValidationError

from kitaru_jev.concurrency import map_concurrently
from kitaru_jev.errors import InputError
from kitaru_jev.importers.chat_log import derive_session_id, parse_chat
from kitaru_jev.storage.files.atomic import read_lines
from kitaru_jev.storage.sessions.metadata import SessionMetadata
from kitaru_jev.storage.sessions.selection import NoSessionsError
from kitaru_jev.text import to_single_line
lazy from kitaru_jev.storage.server.client import KitaruServer, ListedSession

SESSIONS, CHAT, RESULTS = "sessions", "chat", "results"
_NATIVE_FORMATS = SESSIONS, CHAT
_NATIVE_SHAPES = '{"session", "nodes"}, {"messages"} or {"inputs", "outputs"}'
_MAX_SAMPLED_LINES = 100
# Matches the session's id if no nested object precedes it, as in every line that Kitaru writes.
LEADING_ID = re.compile(r'\{\s*"session":\s*\{[^{}]*?"id":\s*"([0-9a-f-]{36})"')
# pandas writes NaN for an empty cell.
_JSON_CONSTANTS = {"NaN": None, "Infinity": math.inf, "-Infinity": -math.inf}
_FETCH_BATCH_SIZE = 16

type SessionOrError = NamedSession | UnreadableSession


class OriginalContent(BaseModel):
    """The short `digest` of an exported session before masking. It applies while the content has `masked_digest`."""

    digest: str
    masked_digest: str


class NamedSession(SessionView):
    """A session with its agent's name and version number, for which `SessionView` has only ids.

    A chat also has the `record_hash` of its entire line, and the `unread_keys` that were ignored.
    """

    agent_name: str | None = None
    agent_version: int | None = None
    newer_version: int | None = None
    original: OriginalContent | None = None
    record_hash: str | None = Field(None, exclude=True)
    unread_keys: Sequence[str] = Field((), exclude=True)

    @classmethod
    def from_listing(cls, view: SessionView | SessionWithNodesResponse, metadata: SessionMetadata) -> Self:
        agent = {"agent_name": metadata.agent, "agent_version": metadata.version}
        return cls.model_validate(dict(view) | agent | {"newer_version": metadata.newer_version})

    @property
    def copy_key(self) -> str | None:
        """For a chat without an id, the key that it shares with every identical chat."""
        return None if self.session.external_id else self.record_hash

    def with_id(self, session_id: uuid.UUID) -> Self:
        return self.model_copy(update={"session": self.session.model_copy(update={"id": session_id})})

    def get_unmasked_metadata(self) -> SessionMetadata:
        return SessionMetadata.from_session_unmasked(self.session, self.agent_name, self.agent_version)


class UnreadableSession(NamedTuple):
    """A record or a session that cannot be evaluated. `source` identifies it, as in `FILE, line N`."""

    source: str
    reason: str
    session_id: str | None = None


class ChatIds:
    """Assigns an id to each copy of a chat that has none, and rejects a chat that reuses an id for other content.

    `earlier_views` already have their ids.
    """

    def __init__(self, earlier_views: Iterable[NamedSession] = ()) -> None:
        self._first_occurrences: dict[uuid.UUID, tuple[str, str]] = {}
        self._copy_counts = Counter(view.copy_key for view in earlier_views)

    def identify_session(self, view: SessionOrError, source: str) -> SessionOrError:
        if isinstance(view, UnreadableSession) or not view.record_hash:
            return view
        if key := view.copy_key:
            self._copy_counts[key] += 1
            # Results and labels files store these ids, so the derivation must not change.
            number = self._copy_counts[key]
            return view if number == 1 else view.with_id(derive_session_id(f"{key}#{number}"))
        record_hash, first_source = self._first_occurrences.setdefault(view.session.id, (view.record_hash, source))
        if record_hash == view.record_hash:
            return view
        return UnreadableSession(source, f"{first_source} has the same id and different content. Use unique ids.")


def parse_session(line: str, source: str) -> SessionOrError:
    try:
        # Pydantic's JSON parser rejects lone surrogates and deep nesting, and recordings contain both.
        return parse_record(json.loads(line.encode(), parse_constant=_JSON_CONSTANTS.get), source)
    except UnicodeEncodeError:
        return UnreadableSession(source, "The line is not UTF-8. Save the file as UTF-8.")
    except (ValueError, RecursionError) as error:
        return UnreadableSession(source, f"The line is not readable JSON: {error}.")


def parse_record(record: Any, source: str) -> SessionOrError:
    """Parse a session or a chat from `record`, which must be JSON data: see `state.to_jsonable`."""
    if (format_name := detect_record_format(record)) not in _NATIVE_FORMATS:
        return UnreadableSession(source, f"Not a {_NATIVE_SHAPES} object. {get_format_hint(format_name)}")
    try:
        return NamedSession.model_validate(parse_chat(record) if format_name == CHAT else record)
    except InputError as error:
        return UnreadableSession(source, str(error))
    except ValidationError as error:
        first_error = error.errors()[0]
        reason = f"{'.'.join(map(str, first_error['loc'])) or 'the record'}: {first_error['msg']}"
        return UnreadableSession(source, to_single_line(f'Not a {{"session", "nodes"}} object from Kitaru ({reason}).'))


def read_session_files(
    paths: Sequence[Path], earlier_views: Iterable[NamedSession] = (), pipe_copies: Mapping[Path, Path] = frozendict()
) -> Iterator[SessionOrError]:
    chat_ids = ChatIds(earlier_views)
    for path in paths:
        for line_number, line in read_lines(pipe_copies.get(path, path)):
            source = f"{path}, line {line_number}"
            yield chat_ids.identify_session(parse_session(line, source), source)


def count_session_lines(paths: Sequence[Path]) -> int | None:
    """Count the sessions and check each file's format before any request is sent. Return None if a path is a pipe."""
    if not all(path.is_file() or not path.exists() for path in paths):
        return None
    line_count = 0
    for path in paths:
        if next(read_lines(path), None) is None:
            raise NoSessionsError(f"{path} holds no session. Write a sessions file with `kitaru-jev export`.")
        _require_native_format(path)
        with path.open("rb") as file:
            line_count += sum(not line.isspace() for line in file)
    return line_count


def read_filtered_sessions(
    read_sessions: Callable[[], Iterator[SessionOrError]],
    total: int | None,
    select_indexes: Callable[[Mapping[int, SessionMetadata]], set[int]],
) -> tuple[Iterator[SessionOrError], int]:
    """Return the sessions that `select_indexes` keeps, and their count. An unreadable one may match, so it stays."""
    if total is None:
        raise InputError("--agent, --since and --until read the sessions twice, so save the pipe to a file first.")
    views = enumerate(read_sessions())
    metadata = {index: view.get_unmasked_metadata() for index, view in views if isinstance(view, NamedSession)}
    excluded = metadata.keys() - select_indexes(metadata)
    return (view for index, view in enumerate(read_sessions()) if index not in excluded), total - len(excluded)


def find_sessions_in_files(
    paths: Sequence[Path], ids: Iterable[uuid.UUID], earlier_views: Iterable[NamedSession] = ()
) -> Iterator[NamedSession]:
    """Yield the first readable line of each session in `ids`, and stop reading after the last one."""
    remaining_ids, chat_ids = set(map(str, ids)), ChatIds(earlier_views)
    for path in paths:
        if path.is_file():
            _require_native_format(path)
        for _, line in read_lines(path):
            if not remaining_ids:
                return
            if (match := LEADING_ID.match(line)) and match[1] not in remaining_ids:
                continue
            view = chat_ids.identify_session(parse_session(line, str(path)), str(path))
            if isinstance(view, NamedSession) and str(view.session.id) in remaining_ids:
                remaining_ids.remove(str(view.session.id))
                yield view


def read_server_sessions(server: KitaruServer, sessions: Sequence[ListedSession]) -> Iterator[SessionOrError]:
    responses = _fetch_in_batches(server, [session.id for session in sessions])
    for session, response in zip(sessions, responses, strict=True):
        if response:
            yield NamedSession.from_listing(response, session.unmasked_metadata)
        elif session.in_progress and session.is_replay:
            yield UnreadableSession(str(session.id), "The replay has recorded no session.", str(session.id))
        else:
            yield UnreadableSession(str(session.id), "The session was deleted.", str(session.id))


def fetch_sessions(server: KitaruServer, ids: Sequence[uuid.UUID]) -> Iterator[SessionView]:
    """Yield the sessions in `ids` that exist on `server`, in order."""
    responses = filter(None, _fetch_in_batches(server, ids))
    return (SessionView(session=response.session, nodes=response.nodes) for response in responses)


def detect_record_format(record: object) -> str | None:
    """Return `SESSIONS`, `CHAT`, `RESULTS` or an importer's name, based on keys that are unique to that format."""
    match record:
        case {"session": _, "nodes": _}:
            return SESSIONS
        case {"messages": _}:
            return CHAT
        case {"observations": _, **others} if "inputs" not in others:
            return "langfuse"
        case {"traceId": _, "startTime": _, "type": _} | {"type": str(), "body": dict()}:
            return "langfuse"
        case {"run_type": _, "trace_id": _} | {"runs": [{"run_type": _}, *_]}:
            return "langsmith"
        case {"span_attributes": _} | {"root_span_id": _} | {"events": [{"root_span_id": _}, *_]}:
            return "braintrust"
        case {"info": dict(), "data": dict()} | {"traces": [{"info": _}, *_]}:
            return "mlflow"
        case {"span_name": _, "start_timestamp": _}:
            return "logfire"
        case {"span_kind": _} | {"context": {"span_id": _}} | {"traceId": _, "spans": _}:
            return "phoenix"
        case {"external_id": _, "nodes": _}:
            return "jsonl"
        case {"inputs": _} | {"outputs": _}:
            return CHAT
        case {"session_id": _, "passed": _, "explanation": _} | {"session_id": _, "error": _, "evaluator_params": _}:
            return RESULTS
        case {"session": dict()}:
            return SESSIONS
    return None


def detect_text_format(text: str) -> str | None:
    """Return the format of the first record in `text`, which is JSON lines or a JSON array."""
    with suppress(ValueError, RecursionError):
        return detect_record_format(json.JSONDecoder().raw_decode(text.lstrip().removeprefix("[").lstrip())[0])
    return None


def get_format_hint(format_name: str | None) -> str:
    if format_name is None:
        return "For a tracing tool's JSON export, add --importer with the tool's name."
    if format_name == RESULTS:
        return "It is a results file, which `kitaru-jev report` reads. Pass the sessions that were judged instead."
    if format_name in _NATIVE_FORMATS:
        return "Sessions and chat logs are read as JSON lines, one object per line, without --importer."
    return f"It looks like a trace export: add --importer {format_name}."


def _require_native_format(path: Path) -> None:
    """Raise one error, rather than one per line, unless one of the first lines of `path` is a session or a chat."""
    first_line, format_name = None, None
    for _, line in islice(read_lines(path), _MAX_SAMPLED_LINES):
        first_line, format_name = first_line or line.strip(), detect_text_format(line)
        if "{\0" in first_line[:4] or first_line in ("[", "{"):
            raise InputError(f"{path} must be UTF-8 JSON lines, one session per line. {get_format_hint(None)}")
        if line.startswith('{"session"') or (format_name in _NATIVE_FORMATS and not line.lstrip().startswith("[")):
            return
        if format_name:
            break
    if first_line:
        problem = "is a JSON array" if format_name in _NATIVE_FORMATS else f"has no lines of {_NATIVE_SHAPES}"
        raise InputError(f"{path} {problem}. {get_format_hint(format_name)}")


def _fetch_in_batches(server: KitaruServer, ids: Sequence[uuid.UUID]) -> Iterator[SessionWithNodesResponse | None]:
    async def fetch_session(session_id: uuid.UUID) -> SessionWithNodesResponse | None:
        try:
            return await server.client.sessions.get_with_nodes(session_id)
        except NotFoundError:
            return None

    for batch in batched(ids, _FETCH_BATCH_SIZE, strict=False):
        yield from server.run(map_concurrently(fetch_session, batch, _FETCH_BATCH_SIZE))
