"""Write a results file: append rows to FILE.unfinished as sessions finish, and write FILE when the run ends."""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from kitaru_jev import __version__
from kitaru_jev.errors import InputError
from kitaru_jev.storage.files.atomic import append_atomically, lock_file, replace_atomically, resolve_symlink
from kitaru_jev.storage.files.results import (
    CHANGED_SESSION_ERROR,
    Row,
    Status,
    get_row_model,
    get_unfinished_paths,
    parse_rows,
    read_records,
)
from kitaru_jev.storage.sessions.digest import is_same_content
from kitaru_jev.storage.sessions.metadata import SessionMetadata
from kitaru_jev.storage.sessions.selection import NoSessionsError
from kitaru_jev.verdicts.rubric import Rubric

MAX_BUFFERED_LINES = 1000


class ReusableResult(NamedTuple):
    """The stored result of a session that this run need not judge."""

    statuses: dict[str, Status]
    models: frozenset[str]


class _IndexEntry(NamedTuple):
    """The latest line of a session and question. `fingerprint` is None unless this run may reuse it."""

    line_number: int
    fingerprint: str | None
    status: Status
    model: str | None
    rubric: Rubric


class ResultsWriter:
    """During a run FILE does not exist: its rows are in FILE.unfinished, where a later line supersedes an earlier one.

    `run_id` is the same when a command is repeated. With `append`, rows of other sessions and questions stay in the
    file. `inputs` are the sessions files, whose unreadable lines each run reports again. Superseded rows were paid
    for, so they move to FILE.replaced.
    """

    def __init__(
        self, path: Path, rubric: Rubric, run_id: str, append: bool = False, inputs: Sequence[Path] = ()
    ) -> None:
        self.path, self._marker_paths = resolve_symlink(path), get_unfinished_paths(path)
        self._unfinished_path = self._marker_paths[0]
        self.rubric, self._run_id, self._append, self._inputs = rubric, run_id, append, inputs
        self.replaced_path = Path(f"{self.path}.replaced")
        self.replaced_count = 0
        self._line_count = self._initial_line_count = 0
        self._index: dict[tuple[str, str], _IndexEntry] = {}
        self._reused: dict[str, dict[str, Any]] = {}
        # With `append`: each session's latest digest, and the latest metadata of those whose digest has changed.
        self._digests: dict[str, str] = {}
        self._changed_sessions: dict[str, SessionMetadata] = {}
        # The subset of `_digests` whose ids came from a chat log or an import, and so may not be unique.
        self.digests_by_user_id: dict[str, str] = {}
        if self.path.suffix == ".unfinished":
            raise InputError(f"{path} is the name of an unfinished run's file. Give --out without the .unfinished.")

    @contextmanager
    def open(self) -> Iterator[Self]:
        with lock_file(self.path, timeout=0):
            had_file, was_complete = self.path.exists(), self._start_run()
            try:
                yield self
            except BaseException as error:
                if isinstance(error, NoSessionsError) and had_file and not self._append:
                    raise NoSessionsError(
                        f"{error} The earlier rows of {self.path} stay in {self._unfinished_path} until the next run, "
                        "so that no gate counts them as this run's."
                    ) from None
                # A command that is rejected for invalid input is not a run, and leaves the file unchanged.
                is_rejected = isinstance(error, InputError | FileNotFoundError | IsADirectoryError | PermissionError)
                if was_complete and self._line_count == self._initial_line_count and (is_rejected or not had_file):
                    self._roll_back(had_file)
                raise
            self._finish_run()

    def find_reusable(self, session_id: str, fingerprint: str) -> ReusableResult | None:
        """Return a session's result if all its rows have `fingerprint`, this run's params and this package version."""
        entries = {}
        for name in self.rubric.row_names:
            if (entry := self._index.get((session_id, name))) is None or entry.fingerprint != fingerprint:
                return None
            entries[name] = entry
        models = frozenset(entry.model for entry in entries.values() if entry.model)
        return ReusableResult({name: entry.status for name, entry in entries.items()}, models)

    def mark_reused(self, session_id: str, **fields: Any) -> None:
        """Make a session's stored rows part of this run, and update their `fields`."""
        self._reused[session_id] = fields

    def add_rows(self, rows: Sequence[Row]) -> None:
        append_atomically(self._unfinished_path, "".join(_format_line(row.to_dict(), self._run_id) for row in rows))
        for row in rows:
            self._index_row(row)

    def _start_run(self) -> bool:
        """Move the rows of FILE and of a killed run to a new FILE.unfinished. Return whether the last run finished."""
        run_ids: set[str | None] = set()
        has_marker = any(path.exists() for path in self._marker_paths)
        with replace_atomically(self._unfinished_path, mode_source=self.path) as file:
            for path in filter(Path.exists, (self.path, self._unfinished_path)):
                for (_, fields), row in parse_rows(path, skip_truncated_last_line=True):
                    run_ids.add(row.unfinished)
                    file.write(_format_line(fields, self._run_id))
                    self._index_row(row)
            was_complete = not has_marker and run_ids <= {None}
            if self._append and not was_complete and run_ids and run_ids - {None} != {self._run_id}:
                raise InputError(
                    f"Cannot use --append: the last run into {self.path} has not finished. "
                    "Repeat that command to resume it, or omit --append."
                )
        self.path.unlink(missing_ok=True)
        self._initial_line_count = self._line_count
        return was_complete

    def _index_row(self, row: Row) -> None:
        self._line_count += 1
        rubric = row.rubric or self.rubric
        is_reusable = row.error is None and row.package_version == __version__ and rubric.is_equivalent(self.rubric)
        fingerprint = sys.intern(row.fingerprint) if is_reusable and row.fingerprint else None
        session_id, model = sys.intern(row.session_id or f"line {self._line_count}"), get_row_model(row)
        for name in [row.name] if row.error is None else rubric.row_names:
            entry = _IndexEntry(self._line_count, fingerprint, row.get_status(rubric.has_verdicts(name)), model, rubric)
            self._index[session_id, sys.intern(name)] = entry
        if self._append and row.session and (digest := row.session.digest):
            if not is_same_content(self._digests.get(session_id), digest):
                self._changed_sessions[session_id] = row.session
            self._digests[session_id] = digest
            if row.session.agent_id is None:
                self.digests_by_user_id[session_id] = digest

    def _finish_run(self) -> None:
        latest_line_numbers, replaced_lines = {entry.line_number for entry in self._index.values()}, list[str]()
        with replace_atomically(self.path, mode_source=self._unfinished_path) as file:
            for line_number, fields in read_records(self._unfinished_path):
                is_new = line_number > self._initial_line_count
                final = (fields if is_new else self._carry_over(fields)) if line_number in latest_line_numbers else None
                replacement = final and self._invalidate_line(final)
                if final:
                    file.write(_format_line(replacement or final))
                if (replacement or not final) and fields.get("error") is None:
                    replaced_lines.append(_format_line(fields))
                if len(replaced_lines) >= MAX_BUFFERED_LINES:
                    self._flush_replaced(replaced_lines)
            self._flush_replaced(replaced_lines)
        self._remove_markers()

    def _flush_replaced(self, lines: list[str]) -> None:
        if lines:
            self.replaced_path.touch(self._unfinished_path.stat().st_mode)
            append_atomically(self.replaced_path, "".join(lines))
            self.replaced_count += len(lines)
            lines.clear()

    def _carry_over(self, fields: dict[str, Any]) -> dict[str, Any] | None:
        """Return the final `fields` of a line that an earlier run wrote, or None if the line does not stay."""
        session_id = fields.get("session_id")
        if session_id in self._reused and fields.get("name") in self.rubric.row_names:
            row, updates = Row.model_validate(fields | {"evaluator_params": self.rubric}), self._reused[session_id]
            if row.session and (metadata := updates.get("session")) and metadata.models is None:
                # A server's listing has no nodes, so the values that were read from them still apply.
                stored = {key: getattr(row.session, key) for key in ("models", "tools", "digest")}
                updates = updates | {"session": replace(metadata, **stored)}
            return row.model_copy(update=updates).to_dict()
        is_obsolete_error = session_id is None and self._was_read_again(str(fields.get("source")))
        return fields if self._append and not is_obsolete_error else None

    def _invalidate_line(self, fields: dict[str, Any]) -> dict[str, Any] | None:
        """If a line of another question is about a session's earlier content, return the error that replaces it."""
        session_id = str(fields.get("session_id"))
        session = self._changed_sessions.get(session_id)
        if session is None or is_same_content((fields.get("session") or {}).get("digest"), session.digest):
            return None
        if fields.get("error") is not None:
            return fields | {"session": Row(error=fields["error"], session=session).to_dict()["session"]}
        rubric = self._index[session_id, fields["name"]].rubric
        error = Row(session_id=session_id, error=CHANGED_SESSION_ERROR, session=session, evaluator_params=rubric)
        return error.to_dict() | {
            key: fields[key] for key in {"baseline_session_id", "package_version"} & fields.keys()
        }

    def _was_read_again(self, source: str) -> bool:
        """Return whether this run read the `source` of an earlier error: a file's line or trace, or a duplicate id."""
        if (source, self.rubric.row_names[0]) in self._index:
            return True
        separators = ", line ", ", rejected trace "
        return any(Path(source.rpartition(separator)[0]) in self._inputs for separator in separators)

    def _roll_back(self, had_file: bool) -> None:
        if had_file:
            with replace_atomically(self.path, mode_source=self._unfinished_path) as file:
                file.writelines(_format_line(fields) for _, fields in read_records(self._unfinished_path))
        self._remove_markers()

    def _remove_markers(self) -> None:
        for path in self._marker_paths:
            path.unlink(missing_ok=True)


def _format_line(fields: dict[str, Any], run_id: str | None = None) -> str:
    """Serialize `fields`, marked as unfinished if and only if `run_id` is set."""
    line = {"unfinished": run_id} | fields | {"unfinished": run_id}
    if run_id is None:
        del line["unfinished"]
    return json.dumps(line) + "\n"
