"""Index sessions by id, so that they can be read in any order."""

import shutil
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from kitaru_jev.storage.sessions import readers
from kitaru_jev.storage.sessions.metadata import SessionMetadata
from kitaru_jev.storage.sessions.readers import NamedSession, SessionOrError, UnreadableSession
from kitaru_jev.text import parse_uuid


class SessionIndex:
    """Holds file offsets, not sessions. Without `read_metadata`, a line that starts with its id is not parsed."""

    def __init__(self, paths: Sequence[Path], read_metadata: bool) -> None:
        readers.count_session_lines(paths)  # rejects an empty file or another format
        self._lines: dict[uuid.UUID, list[_LineLocation]] = {}
        self.metadata: dict[uuid.UUID, SessionMetadata] = {}
        self.unreadable: list[UnreadableSession] = []
        chat_ids = readers.ChatIds()
        for line, text in _iter_lines(paths):
            match = None if read_metadata else readers.LEADING_ID.match(text)
            if match and (session_id := parse_uuid(match[1])):
                self._lines.setdefault(session_id, []).append(line)
                continue
            view = chat_ids.identify_session(line.parse(text.encode("latin-1")), line.source)
            if isinstance(view, UnreadableSession):
                self.unreadable.append(view)
                continue
            self._lines.setdefault(view.session.id, []).append(line._replace(copy_key=view.copy_key))
            if read_metadata and view.session.id not in self.metadata:
                self.metadata[view.session.id] = view.get_unmasked_metadata()
        self.ids = set(self._lines)

    def read(self, session_id: uuid.UUID) -> SessionOrError:
        """Return the first readable line that has `session_id`."""
        for line in self._lines[session_id]:
            with line.path.open("rb") as file:
                file.seek(line.offset)
                view = line.parse(file.read(line.size))
            if isinstance(view, NamedSession):
                if line.copy_key and line.copy_key == view.copy_key:
                    return view.with_id(session_id)
                if view.session.id == session_id:
                    break
                view = UnreadableSession(str(line.path), "The file changed after it was indexed. Run again.")
        return view


class ImportedIndex:
    """The interface of `SessionIndex` for a trace export, whose sessions are already in memory."""

    def __init__(self, views: Iterable[SessionOrError]) -> None:
        views = list(views)
        self.unreadable = [view for view in views if isinstance(view, UnreadableSession)]
        first_views = {view.session.id: view for view in reversed(views) if isinstance(view, NamedSession)}
        self.metadata = {session_id: view.get_unmasked_metadata() for session_id, view in first_views.items()}
        self.ids, self.read = set(first_views), first_views.__getitem__


@contextmanager
def open_session_index(paths: Sequence[Path], read_metadata: bool) -> Iterator[SessionIndex]:
    with TemporaryDirectory() as directory:
        copies = copy_pipes(paths, Path(directory))
        yield SessionIndex([copies.get(path, path) for path in paths], read_metadata)


def copy_pipes(paths: Sequence[Path], directory: Path) -> dict[Path, Path]:
    """Map each pipe in `paths`, which can be read only once, to a copy in `directory`."""
    copies = {path: directory / f"{index}-{path.name}" for index, path in enumerate(paths) if not path.is_file()}
    for path, copy_path in copies.items():
        with path.open("rb") as pipe, copy_path.open("wb") as copy:
            shutil.copyfileobj(pipe, copy)
    return copies


class _LineLocation(NamedTuple):
    path: Path
    number: int
    offset: int
    size: int
    copy_key: str | None = None

    @property
    def source(self) -> str:
        return f"{self.path}, line {self.number}"

    def parse(self, content: bytes) -> SessionOrError:
        return readers.parse_session(content.decode("utf-8-sig", "surrogateescape"), self.source)


def _iter_lines(paths: Sequence[Path]) -> Iterator[tuple[_LineLocation, str]]:
    for path in paths:
        offset = 0
        # Latin-1 has one byte per character, so string lengths are byte offsets.
        with path.open(encoding="latin-1", newline="") as file:
            for number, text in enumerate(file, 1):
                if not text.isspace():
                    yield _LineLocation(path, number, offset, len(text)), text
                offset += len(text)
