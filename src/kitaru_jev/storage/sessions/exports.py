"""Read a tracing tool's export with Kitaru's importer for that tool, without a server."""

import codecs
import json
import re
import uuid
from collections.abc import Iterable, Iterator, Sequence
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import Any

from kitaru.task.importer import ImportedSession, ImportFailure, SessionImportError, flatten_nodes, session_request

from kitaru_jev.errors import InputError
from kitaru_jev.importers.chat_log import build_session_fields, derive_session_id
from kitaru_jev.masking import mask
from kitaru_jev.params.loading import read_params_file
from kitaru_jev.params.redact import REDACT_PRESETS
from kitaru_jev.storage.sessions import readers
from kitaru_jev.storage.sessions.readers import NamedSession, SessionOrError, UnreadableSession
from kitaru_jev.storage.sessions.selection import NoSessionsError
from kitaru_jev.text import to_single_line, truncate_middle

# An importer loads the entire file, and small spans then take about 27 times their size in memory.
MAX_EXPORT_BYTES = 100_000_000
_PROJECT_PARAMS = "source_instance", "project_id", "project_name", "project", "experiment_id"
# Pydantic's errors quote a truncated input value, in which masking cannot recognise a credential.
_QUOTED_INPUT = re.compile(r" \[type=\w+, input_value=.*|\n\s*For further information.*")


def read_importer_params(json_or_path: str) -> dict[str, Any]:
    if not json_or_path.lstrip().startswith(("{", "[")):
        return read_params_file(Path(json_or_path), _require_object)
    try:
        return _require_object(json.loads(json_or_path))
    except json.JSONDecodeError as error:
        raise InputError(f"--importer-params is not valid JSON: {error}.") from None


class ExportReader:
    """Reads files with one `importer`. Each file is parsed once and cached, so it may be a pipe."""

    def __init__(self, importer: str, params: dict[str, Any]) -> None:
        self._importer, self._params, self._id_prefix = importer, params, ""
        if importer != "jsonl" and not any(params.get(key) for key in _PROJECT_PARAMS):
            # Importers reject a trace without a project, which namespaces ids on a server. Many exports name none.
            self._params, self._id_prefix = params | {"source_instance": importer}, f"{importer}:"
        self._cache: dict[Path, list[SessionOrError]] = {}

    def read(self, paths: Sequence[Path]) -> Iterator[SessionOrError]:
        _check_size(sum(path.stat().st_size for path in set(paths)), paths)
        for path in paths:
            if path not in self._cache:
                self._cache[path] = self._parse_file(path)
        return (view for path in paths for view in self._cache[path])

    def find_sessions(self, paths: Sequence[Path], ids: Iterable[uuid.UUID]) -> Iterator[NamedSession]:
        remaining_ids = set(ids)
        for view in self.read(paths):
            if isinstance(view, NamedSession) and view.session.id in remaining_ids:
                remaining_ids.remove(view.session.id)
                yield view

    def _parse_file(self, path: Path) -> list[SessionOrError]:
        content, error_prefix = _read_export(path), f"--importer {self._importer} cannot read {path}"
        # Several importers accept another tool's records, and produce sessions without the evidence.
        if (format_name := readers.detect_text_format(content.decode(errors="replace"))) not in (None, self._importer):
            raise InputError(f"{error_prefix}. {readers.get_format_hint(format_name)}")
        parse = import_module(f"kitaru_{self._importer}_importer.importer").parse
        try:
            items = [self._convert_item(item) for item in parse(content, self._params)]
            items += _find_empty_langfuse_traces(content) if self._importer == "langfuse" else ()
        except Exception as error:  # an importer may raise any exception on unexpected input
            raise NoSessionsError(f"{error_prefix}: {_sanitize_error(str(error))}") from None
        views = [item for item in items if isinstance(item, NamedSession)]
        if not views:
            reason = next((item.error for item in items if isinstance(item, ImportFailure)), "It contains no trace")
            raise NoSessionsError(f"{error_prefix}: {_sanitize_error(reason)}")
        payloads = (view.session.outputs or any(node.inputs or node.outputs for node in view.nodes) for view in views)
        if format_name is None and not any(payloads):  # Braintrust's importer converts any JSON object to a session
            raise NoSessionsError(f"{error_prefix}: no record has an input or an output. Check the importer's name.")
        numbers = count(1)
        return [_to_unreadable(i, path, next(numbers)) if isinstance(i, ImportFailure) else i for i in items]

    def _convert_item(self, item: ImportedSession | ImportFailure) -> NamedSession | ImportFailure:
        """Return the session as a server would store it."""
        if isinstance(item, ImportFailure):
            return item
        external_id = item.external_id.removeprefix(self._id_prefix)
        session_id = derive_session_id(external_id)
        try:
            nodes = flatten_nodes(item.nodes)
            session = dict(session_request(item, None, self._importer)) | build_session_fields(session_id)
            session |= {
                "external_id": external_id,
                "llm_call_count": sum(node.node_type == "llm_call" for node in nodes),
                "tool_call_count": sum(node.node_type == "tool_call" for node in nodes),
            }
            nodes.sort(key=lambda node: (node.started_at is None, node.started_at or 0))
            stored_nodes = [
                vars(node) | {"id": uuid.uuid5(session_id, node.external_id), "session_id": session_id}
                for node in nodes
            ]
            return NamedSession.model_validate({"session": session, "nodes": stored_nodes})
        except (SessionImportError, ValueError) as error:
            return ImportFailure(line=0, external_id=external_id, error=str(error))


def _require_object(params: object) -> dict[str, Any]:
    if not isinstance(params, dict):
        raise InputError('--importer-params must be an object, such as {"join_on": "metadata.ticket"}.')
    return params


def _check_size(byte_count: int, paths: Sequence[Path]) -> None:
    if byte_count > MAX_EXPORT_BYTES:
        raise InputError(
            f"Cannot read {', '.join(map(str, paths))}: --importer reads at most {MAX_EXPORT_BYTES // 1_000_000} MB. "
            "Export shorter periods and run each with --append, or import into a Kitaru server."
        )


def _read_export(path: Path) -> bytes:
    with path.open("rb") as file:
        content = file.read(MAX_EXPORT_BYTES + 1).removeprefix(codecs.BOM_UTF8)
    _check_size(len(content), [path])  # `stat` reports no size for a pipe
    # JSON allows these characters in a string, but the importers split lines on them.
    for separator in "\x85\u2028\u2029":
        content = content.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return content


def _find_empty_langfuse_traces(content: bytes) -> list[ImportFailure]:
    """Return a failure for each trace without observations, which Langfuse's importer drops silently."""
    try:
        document = json.loads(content)
        records = document if isinstance(document, list) else [document]
    except ValueError:
        records = [json.loads(line) for line in content.splitlines() if line.strip()]
    trace_ids, observed_ids = list[str](), set[str]()
    for record in records:
        match record:
            case {"observations": [], "id": trace_id} | {"type": "trace" | "trace-create", "body": {"id": trace_id}}:
                trace_ids.append(str(trace_id))
            case {"observations": [_, *_], "id": trace_id} | {"body": {"traceId": trace_id} | {"trace_id": trace_id}}:
                observed_ids.add(str(trace_id))
    empty_ids = (trace_id for trace_id in dict.fromkeys(trace_ids) if trace_id not in observed_ids)
    reason = "The trace has no observations, so the importer skips it"
    return [ImportFailure(line=0, external_id=trace_id, error=reason) for trace_id in empty_ids]


def _to_unreadable(failure: ImportFailure, path: Path, number: int) -> UnreadableSession:
    """Most importers set `failure.line` to a counter, so the trace id identifies the record instead."""
    suffix = f" ({_sanitize_error(failure.external_id).removesuffix('.')})" if failure.external_id else ""
    return UnreadableSession(f"{path}, rejected trace {number}{suffix}", _sanitize_error(failure.error))


def _sanitize_error(text: str) -> str:
    masked = mask(_QUOTED_INPUT.sub("", text), list(REDACT_PRESETS)).value
    return truncate_middle(to_single_line(masked), 300).removesuffix(".") + "."
