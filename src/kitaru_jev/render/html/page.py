"""Render a page with its embedded transcripts, or a fragment for a notebook."""

import hashlib
import json
from base64 import b64encode
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from importlib.resources import files
from itertools import islice
from typing import Any, Literal, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
lazy from kitaru.task.evaluator import SessionView

from kitaru_jev.analysis.gates import Gate
from kitaru_jev.errors import TooLargeError
from kitaru_jev.params.model import RequestParams
from kitaru_jev.params.model_names import STAND_IN_MODEL, is_same_model
from kitaru_jev.params.redact import merge_redact
from kitaru_jev.render.html.index import CaseRow, Link, PageIndex, SessionKey, filter_visible
from kitaru_jev.render.views.blocks import Block, Heading, Item, Verbatim, format_cell
from kitaru_jev.render.views.formatting import build_gates_table, format_instructions, group_by
from kitaru_jev.text import escape_control_characters, format_count, parse_host, parse_uuid, to_single_line
lazy from kitaru_jev.render.views.transcript import Entry, Segment, build_entries, build_full_state

_MAX_TOP_FAILURES = 4
# Takes a run name and session ids, and yields the sessions that it finds.
type SessionReader = Callable[[str, Sequence[str]], Iterable[SessionView]]
_MAX_TOTAL_BYTES, _MAX_TRANSCRIPT_BYTES = 10_000_000, 500_000
_MAX_UNFOLDED_LENGTHS = {"system": 240, "tool": 400, "user": 2000, "assistant": 2000, "answer": 4000, "other": 400}
_SHOW_ADVICE = "Read it with `kitaru-jev show`."
_NO_SOURCE_NOTICE = (
    "This page has no transcripts. To include them, generate it again with --sessions FILE, "
    "or with --server URL if the sessions are in Kitaru."
)


class TopFailures(NamedTuple):
    """A question's worst cases, shown at the top of the page. `link` opens all of them."""

    question: str
    instructions: str
    link: Link
    rows: list[CaseRow]
    remaining_count: int


def render_page(
    kind: Literal["report", "comparison"],
    index: PageIndex,
    source: TranscriptSource,
    *,
    transcript_order: Iterable[CaseRow],
    searchable_rows: Sequence[CaseRow],
    failures: Iterable[Sequence[CaseRow]],
    gates: Sequence[Gate],
    **context: object,
) -> str:
    """Render the template named `kind` with `context`. `failures` has one list of rows per question."""
    outcome = "failed" if kind == "report" else "broken"
    top_failures = [_build_top_failures(index, outcome, rows) for rows in failures if rows]
    search_link = index.link_rows("All sessions", searchable_rows, "Search all sessions")
    embedded = _embed_transcripts(index, filter_visible(transcript_order), source)
    style, script = (files(__package__).joinpath(name).read_text("utf-8") for name in ("page.css", "page.js"))
    models = {row.results.model for row in index.rows}
    # The Content-Security-Policy allows the page's style and script by hash, and nothing else.
    hashes = f"style-src {_compute_source_hash(style)}; script-src {_compute_source_hash(script)}"
    template = _create_environment().get_template(f"{kind}.html")
    return template.render(
        context,
        kind=kind,
        policy=f"default-src 'none'; base-uri 'none'; form-action 'none'; {hashes}",
        style=style,
        script=script,
        data=_to_script_json(index.to_script_data() | embedded.script_data),
        embedded=embedded,
        is_stand_in=any(model and is_same_model(model, STAND_IN_MODEL) for model in models),
        search_link=search_link,
        gates=build_gates_table(gates),
        top_failures=top_failures,
    )


def render_html_fragment(blocks: Iterable[Block]) -> str:
    """Return `blocks` as escaped HTML without a style sheet or script, for a notebook's `_repr_html_`."""
    template = _create_environment().from_string('{% import "macros.html" as m %}{{ m.render_blocks(blocks) }}')
    # The two classes stop Jupyter from typesetting recorded text between dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{template.render(blocks=blocks)}</div>'


class TranscriptSource(NamedTuple):
    read: SessionReader | None
    max_count: int
    dashboard_url: str | None = None


class _EmbeddedTranscripts(NamedTuple):
    """`transcripts` maps session numbers to JSON text. `script_data` has the notices for the other sessions."""

    transcripts: dict[int, str]
    summary: str
    script_data: dict[str, Any]


def _build_top_failures(index: PageIndex, outcome: str, rows: Sequence[CaseRow]) -> TopFailures:
    results, top_rows = rows[0].results, filter_visible(rows)[:_MAX_TOP_FAILURES]
    link = index.link_rows(f"{results.name}: {outcome}", rows, f"{len(rows):,} {outcome}")
    return TopFailures(results.name, format_instructions(results), link, top_rows, len(rows) - len(top_rows))


@cache
def _create_environment() -> Environment:
    loader = PackageLoader(__package__, ".")
    environment = Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=StrictUndefined
    )
    environment.filters |= {"cell": format_cell, "printable": escape_control_characters}
    environment.tests["instance"] = isinstance
    environment.globals |= {cls.__name__: cls for cls in (Heading, Item, Link, Verbatim)}
    return environment


def _compute_source_hash(text: str) -> str:
    return f"'sha256-{b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _embed_transcripts(index: PageIndex, rows: Iterable[CaseRow], source: TranscriptSource) -> _EmbeddedTranscripts:
    """Embed the sessions of `rows` in order, up to `source.max_count` sessions and `_MAX_TOTAL_BYTES`."""
    if source.read is None:
        return _EmbeddedTranscripts({}, _NO_SOURCE_NOTICE, {"defaultNotice": _NO_SOURCE_NOTICE, "notices": {}})
    numbers = index.get_session_numbers()
    requested_keys = list(islice(dict.fromkeys(row.session_key for row in rows), source.max_count))
    texts = _build_transcripts(index, requested_keys, source.read)
    transcripts, notices, remaining_bytes = {}, {}, _MAX_TOTAL_BYTES
    for key in requested_keys:
        if key not in texts:
            notices[numbers[key]] = "This session was not found in --sessions or on --server."
        elif (text := texts[key]) is None or len(text.encode()) > remaining_bytes:
            notices[numbers[key]] = f"This transcript did not fit in the page. {_SHOW_ADVICE}"
        else:
            transcripts[numbers[key]] = text
            remaining_bytes -= len(text.encode())
    summary = f"This page includes the transcripts of {len(transcripts):,} of {format_count(len(numbers), 'session')}"
    summary += "." if len(transcripts) == len(numbers) else ", worst first."
    if missing_count := len(requested_keys) - len(texts):
        summary += f" {missing_count:,} could not be found: check --sessions or --server."
    if oversized_count := len(texts) - len(transcripts):
        summary += f" {oversized_count:,} did not fit in {_MAX_TOTAL_BYTES // 1_000_000} MB."
    notice = f"{summary} This one is not included. {_SHOW_ADVICE} Or generate the page with a higher --transcripts."
    url = source.dashboard_url if parse_host(source.dashboard_url or "") else None  # rejects `javascript:` URLs
    return _EmbeddedTranscripts(
        transcripts, summary, {"defaultNotice": notice, "notices": notices, "dashboardUrl": url}
    )


def _to_script_json(data: object) -> str:
    """Serialize `data` so that it cannot close its script element or open an HTML comment in it."""
    return json.dumps(data, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")


def _build_transcripts(index: PageIndex, keys: list[SessionKey], read: SessionReader) -> dict[SessionKey, str | None]:
    """Serialize each session that `read` finds. The value is None for one that is too large for any page."""
    rows_by_session, params = group_by(index.rows, lambda row: row.session_key), _merge_masking_params(index)
    texts: dict[SessionKey, str | None] = {}
    for run, run_keys in group_by(keys, lambda key: key[0]).items():
        keys_by_uuid = {parse_uuid(session_id): (run, session_id) for _, session_id in run_keys}
        for session in read(run, [session_id for _, session_id in run_keys]):
            key = keys_by_uuid[session.session.id]
            locations = {to_single_line(row.results.name): row.case.locations for row in rows_by_session[key]}
            try:
                texts[key] = _serialize_entries(build_entries(build_full_state(session, params), locations))
            except TooLargeError:
                texts[key] = None
    return texts


def _merge_masking_params(index: PageIndex) -> RequestParams:
    """Mask whatever the params of any question mask, since all questions share one transcript."""
    rubrics = {id(row.results.rubric): row.results.rubric for row in index.rows}.values()
    all_params = [rubric.params if rubric else RequestParams() for rubric in rubrics]
    redact = merge_redact([params.redact for params in all_params])
    return RequestParams(redact=redact, compact=any(params.compact for params in all_params))


def _serialize_entries(entries: Sequence[Entry]) -> str | None:
    """Serialize `entries` within `_MAX_TRANSCRIPT_BYTES`, dropping the folded text if necessary."""
    for include_folds in (True, False):
        items = []
        for entry in entries:
            segments = entry.split_segments(_MAX_UNFOLDED_LENGTHS[entry.role])
            serialized = [_serialize_segment(segment, include_folds) for segment in segments]
            items.append((entry.role, to_single_line(entry.title), serialized))
        if len((text := _to_script_json(items)).encode()) <= _MAX_TRANSCRIPT_BYTES:
            return text
    return None


def _serialize_segment(segment: Segment, include_folds: bool) -> tuple[str, Sequence[str], int]:
    text = escape_control_characters(segment.text.replace("\r\n", "\n")) if include_folds or not segment.is_fold else ""
    return text, segment.questions, len(segment.text) if segment.is_fold else 0
