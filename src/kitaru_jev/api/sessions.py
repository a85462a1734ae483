"""Read the sessions that a caller passed: files, Python objects or a selection on a server."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, Literal, Self, get_args

lazy from kitaru.task.evaluator import SessionView

from kitaru_jev.api.messages import warn
from kitaru_jev.api.selection import PathLike, ServerSelection, to_list
from kitaru_jev.errors import InputError
from kitaru_jev.text import parse_uuid, truncate_middle
lazy from kitaru_jev.masking import mask
lazy from kitaru_jev.state import normalize_session, to_jsonable
lazy from kitaru_jev.storage.server.client import KitaruServer
lazy from kitaru_jev.storage.sessions import readers
lazy from kitaru_jev.storage.sessions.exports import ExportReader, read_importer_params
lazy from kitaru_jev.storage.sessions.index import copy_pipes
lazy from kitaru_jev.storage.sessions.readers import NamedSession, UnreadableSession

Importer = Literal["langfuse", "langsmith", "braintrust", "phoenix", "logfire", "mlflow", "jsonl"]
type SessionInput = PathLike | Mapping[str, Any] | SessionView
type SessionsInput = SessionInput | Iterable[SessionInput] | ServerSelection
type SessionStream = Iterator[NamedSession | UnreadableSession]
# A dataclass evaluates its annotations, which would resolve the lazy imports. An alias is not evaluated.
type _View = NamedSession
type _Reader = ExportReader
_MAX_KEYS_LENGTH = 200


@dataclass(frozen=True)
class SessionSource:
    """The sessions in `paths` and `views`, filtered by `selection`; without either, those on a server."""

    selection: ServerSelection
    paths: Sequence[Path] = ()
    views: Sequence[_View] = ()
    export_reader: _Reader | None = None
    # The index of each local session that has been read, by id.
    read_order: dict[str | None, int] = field(default_factory=dict)
    pipe_copies: Mapping[Path, Path] = field(default_factory=dict)

    @classmethod
    def from_input(
        cls,
        sessions: SessionsInput | None,
        selection: ServerSelection,
        importer: Importer | None = None,
        importer_params: Mapping[str, Any] | PathLike | None = None,
    ) -> Self:
        items = [] if isinstance(sessions, ServerSelection) else _list_items(sessions)
        paths = [Path(item) for item in items if isinstance(item, str | os.PathLike)]
        views = _parse_objects(items) if len(paths) < len(items) else []
        # A file that is named twice is read once, because each of its lines without an id would count twice.
        paths = list({os.path.realpath(path): path for path in paths}.values())
        if importer is None:
            if importer_params is not None:
                raise InputError("--importer-params needs --importer.")
            return cls(selection, paths, views)
        if importer not in get_args(Importer):
            raise InputError(f"--importer takes one of {', '.join(get_args(Importer))}, not {importer!r}.")
        if not paths:
            raise InputError("--importer reads files. Name them with --sessions FILE.")
        if not isinstance(importer_params, Mapping):
            importer_params = read_importer_params(os.fspath(importer_params or "{}"))
        return cls(selection, paths, views, ExportReader(importer, dict(importer_params)))

    @property
    def is_local(self) -> bool:
        return bool(self.paths or self.views)

    def check(self) -> None:
        self.selection.check_source(self.is_local, "--sessions FILE")

    @contextmanager
    def open(self) -> Iterator[tuple[Iterator[SessionView | UnreadableSession], int | None]]:
        """Yield an iterator over the sessions, and their count if it is known in advance."""
        self.check()
        if self.is_local:
            yield self.read_local()
            return
        with KitaruServer(self.selection.server) as server:
            listing = server.run(self.selection.list_sessions(server))
            yield readers.read_server_sessions(server, listing), len(listing)

    def make_rereadable(self, directory: Path) -> Self:
        """Copy any pipe into `directory`. An `ExportReader` caches what it has read."""
        return self if self.export_reader else replace(self, pipe_copies=copy_pipes(self.paths, directory))

    def read_local(self) -> tuple[SessionStream, int | None]:
        sessions, count = self.read_untracked()
        return self._track_sessions(sessions), count

    def read_untracked(self) -> tuple[SessionStream, int | None]:
        """Like `read_local`, without its warning and without recording `read_order`."""

        def read_sessions() -> SessionStream:
            if self.export_reader:
                return chain(self.export_reader.read(self.paths), self.views)
            return chain(readers.read_session_files(self.paths, self.views, self.pipe_copies), self.views)

        if self.export_reader:
            count: int | None = sum(1 for _ in read_sessions())
        elif (count := readers.count_session_lines(self.paths)) is not None:
            count += len(self.views)
        if not self.selection.has_file_conditions:
            return read_sessions(), count
        return readers.read_filtered_sessions(read_sessions, count, self.selection.filter_file_sessions)

    def find_sessions(self, session_ids: Sequence[str], prefers_last_file: bool = False) -> Iterator[SessionView]:
        """Yield once each of `session_ids` that exists: in file order, or from a server in the given order."""
        if not (ids := list(filter(None, map(parse_uuid, dict.fromkeys(session_ids))))):
            return
        if not self.is_local:
            with KitaruServer(self.selection.server) as server:
                yield from readers.fetch_sessions(server, ids)
            return
        views_by_id = {view.session.id: view for view in reversed(self.views)}
        yield from (views_by_id[session_id] for session_id in ids if session_id in views_by_id)
        paths, remaining_ids = self.paths[:: -1 if prefers_last_file else 1], set(ids) - views_by_id.keys()
        if self.export_reader:
            yield from self.export_reader.find_sessions(paths, remaining_ids)
        else:
            yield from readers.find_sessions_in_files(paths, remaining_ids, self.views)

    def _track_sessions(self, sessions: SessionStream) -> SessionStream:
        """Record `read_order`, and at the end warn about the keys of chats that were not read."""
        unread_keys = set[str]()
        for session in sessions:
            if isinstance(session, NamedSession):
                unread_keys.update(session.unread_keys)
                self.read_order.setdefault(str(session.session.id), len(self.read_order))
            yield session
        if unread_keys:
            keys = truncate_middle(mask(", ".join(map(repr, sorted(unread_keys)))).value, _MAX_KEYS_LENGTH)
            warn(
                f"These keys of the chat log were not read: {keys}. "
                'Put evidence in "messages" or "inputs", and values to group by in "metadata".'
            )


def _list_items(sessions: Any) -> list[Any]:
    """A `SessionView` and a DataFrame are iterable too, over their fields and their column names."""
    if hasattr(sessions, "columns") and hasattr(sessions, "to_dict"):
        return list((sessions.reset_index() if sessions.index.name == "id" else sessions).to_dict("records"))
    return [sessions] if hasattr(sessions, "nodes") else to_list(sessions)


def _parse_objects(items: Sequence[Any]) -> list[NamedSession]:
    """Parse the items that are not paths. An invalid one raises before any request is sent."""
    views, chat_ids = [], readers.ChatIds()
    for index, item in enumerate(items):
        source = f"sessions[{index}]"
        if isinstance(item, SessionView):
            views.append(NamedSession.model_construct(**dict(normalize_session(item))))
        elif isinstance(item, Mapping) and "role" not in item:
            view = chat_ids.identify_session(readers.parse_record(to_jsonable(item, source), source), source)
            if isinstance(view, UnreadableSession):
                raise InputError(f"{source}: {view.reason}")
            views.append(view)
        elif not isinstance(item, str | os.PathLike):
            kind = "a single message" if isinstance(item, Mapping) else f"of type {type(item).__name__}"
            raise InputError(
                f"{source} is {kind}. Pass paths, SessionView objects, a ServerSelection, or one dict per "
                'conversation: [{"messages": [{"role": "user", "content": "Hi"}, ...]}].'
            )
    return views
