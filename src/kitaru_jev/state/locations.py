"""List the candidate locations of a failure in a state, and map each back to the recorded session."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from uuid import UUID

from kitaru.json_pointer import resolve_json_pointer
from kitaru.task.evaluator import SessionView

from kitaru_jev.state.build import State
from kitaru_jev.text import get_ordered_keys, is_blank, to_single_line
from kitaru_jev.transcript import Source, ToolCall, Utterance

# A period does not end a sentence after an initial, a short title, a list item's number or a German day of the month.
_ABBREVIATIONS = (
    r"\b[A-Zz\u0410-\u042f]",
    r"\b(?:Mr|Ms|Dr|No|St|vs|Nr|Sr)",
    r"\b(?:Mrs|Sra|e\.g|i\.e)",
    *(prefix + day for prefix in ("^", r"\b[Aa]m ", r"\b(?:zum|vom|den|dem) ") for day in (r"\d", r"\d\d")),
)
_NOT_AFTER_ABBREVIATION = "".join(f"(?<!{word})" for word in _ABBREVIATIONS)
# Chinese, Japanese, Devanagari, Arabic, Urdu, Armenian, Ethiopic, Burmese and Khmer have unambiguous terminators.
_TERMINATORS = r"[\u3002\uff01\uff1f\u0964\u0965\u061f\u06d4\u0589\u1362\u104b\u17d4]++"
_CLOSING_MARKS = r"[\"')\]*\u00bb\u2019\u201d\u300d\u300f\uff09]*+"
_LOWERCASE = r"a-z\u00df-\u00ff\u03ac-\u03ce\u0430-\u045f"
_SENTENCE = re.compile(
    rf"\S.*?(?:$|{_TERMINATORS}{_CLOSING_MARKS}"
    rf"|(?<![.!?])(?:{_NOT_AFTER_ABBREVIATION}|(?!\.))[.!?]++{_CLOSING_MARKS}(?=\s++[^{_LOWERCASE}]))",
    re.M,
)
# The placeholders that replace a secret, a blob, or a NUL or lone surrogate in a state.
_PLACEHOLDER = re.compile(r"\[(?:masked|binary data)[^\[\]\n]*\]|[\u2400\ufffd]")
_FIELDS_BY_LOCATION_TYPE = {"call": "tool_calls", "message": "conversation"}


class StateLocation(NamedTuple):
    """A location at `path` within `field`. `span` has a sentence's offsets, and `quote` is the text shown to jev."""

    name: str
    quote: str
    field: str
    path: tuple[str | int, ...] = ()
    span: tuple[int, int] | None = None


class Highlight(NamedTuple):
    """A JSON `pointer` into a node (the session if `node_id` is None), and character offsets in the string there."""

    node_id: UUID | None
    pointer: str
    span: tuple[int, int] | None = None


def list_locations(fields: dict[str, Any], field: str) -> list[StateLocation]:
    value = fields.get(field)
    if field == "tool_calls":
        quotes = map(_format_tool_call, value or ())
        return [StateLocation(f"call {index + 1}", quote, field, (index,)) for index, quote in enumerate(quotes)]
    if field == "conversation":
        replies = [(index, entry["content"]) for index, entry in enumerate(value or ()) if entry["role"] == "assistant"]
        return [
            StateLocation(f"message {number}", _format_value(content), field, (index,))
            for number, (index, content) in enumerate(replies, 1)
        ]
    if isinstance(value, str):
        sentences = (match for match in _SENTENCE.finditer(value) if any(map(str.isalnum, match[0])))
        spans = [(match.start(), match.start() + len(match[0].rstrip())) for match in sentences]
        return [
            StateLocation(f"sentence {number}", value[slice(*span)], field, (), span)
            for number, span in enumerate(spans, 1)
        ]
    locations = []
    for number, (path, leaf) in enumerate(_iter_leaves(value, ()) if value is not None else (), 1):
        label = f"{'.'.join(map(str, path))}: " if path else ""
        locations.append(StateLocation(f"field {number}", label + _format_value(leaf), field, path))
    return locations


def find_quoted_location(name: str, quote: str, state: State) -> StateLocation | None:
    """Return the location called `name` in `state`, or None if it does not exist or no longer matches `quote`."""
    locations = list_locations(state.fields, _FIELDS_BY_LOCATION_TYPE.get(name.partition(" ")[0], "final_answer"))
    location = next((location for location in locations if location.name == name), None)
    if location is None:
        return None
    # A stored quote may be truncated in the middle, and another view numbers the placeholders differently.
    current_quote = _normalize_quote(to_single_line(location.quote))
    return location if all(_normalize_quote(segment) in current_quote for segment in quote.split("…")) else None


def get_recorded_value(node_id: UUID | None, pointer: str, session: SessionView) -> Any:
    container = next((node for node in session.nodes if node.id == node_id), session.session)
    return resolve_json_pointer(dict(container), pointer)[1]


def find_highlight(location: StateLocation, state: State, session: SessionView) -> Highlight:
    """Map `location` to the recording in `session`, whose text is neither masked nor compacted."""
    source = _get_source(location, state)
    fallback = Highlight(source.node_id, source.pointer)
    if location.field == "tool_calls":
        return fallback
    recorded = get_recorded_value(source.node_id, source.pointer, session)
    if location.span is None:
        # A structured answer may be inside a wrapper object or a JSON string.
        steps = location.path if location.field == "final_answer" else ()
        relative_pointer = _extend_source(Source(None, ""), steps).pointer
        exists, _ = resolve_json_pointer(recorded, relative_pointer)
        return Highlight(source.node_id, source.pointer + relative_pointer) if exists else fallback
    assert state.transcript is not None
    answer = state.transcript.answer.value
    span = _unmask_span(location.span, state.fields["final_answer"], answer) if isinstance(answer, str) else None
    if span is None:
        return fallback
    sentence = answer[slice(*span)]
    occurrence = answer.count(sentence, 0, span[0])
    texts = [(path, text) for path, text in _iter_leaves(recorded, ()) if isinstance(text, str) and sentence in text]
    # Prefer the answer's own strings: reasoning recorded next to it may contain the same sentence.
    answer_texts = [(path, text) for path, text in texts if text.strip() in answer or answer in text]
    highlights = [
        Highlight(source.node_id, _extend_source(source, path).pointer, match.span())
        for path, text in answer_texts or texts
        for match in re.compile(re.escape(sentence)).finditer(text, max(text.rfind(answer), 0))
    ]
    return highlights[min(occurrence, len(highlights) - 1)] if highlights else fallback


def _normalize_quote(text: str) -> str:
    return "".join(filter(str.isalnum, re.sub(r"#\d+\]|#\d*$|^#?\d+\]", "", text)))


def _format_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _format_tool_call(call: dict[str, Any]) -> str:
    outcome = f"failed: {call['error']}" if call["error"] else f"returned {_format_value(call['result'])}"
    return f"{call['tool']}({'' if is_blank(call['arguments']) else _format_value(call['arguments'])}) {outcome}"


def _iter_leaves(value: Any, path: tuple[str | int, ...]) -> Iterator[tuple[tuple[str | int, ...], Any]]:
    if isinstance(value, dict | list) and value:
        for key in get_ordered_keys(value) if isinstance(value, dict) else range(len(value)):
            yield from _iter_leaves(value[key], (*path, key))  # type: ignore[index]
    else:
        yield path, value


def _get_source(location: StateLocation, state: State) -> Source:
    assert state.transcript is not None
    if location.field == "final_answer":
        return state.transcript.answer.source
    event_type = ToolCall if location.field == "tool_calls" else Utterance
    events = [event for turn in state.transcript.turns for event in turn.events if isinstance(event, event_type)]
    return events[int(location.path[0])].source


def _extend_source(source: Source, path: Sequence[str | int]) -> Source:
    source = source._replace(is_final=False)
    for step in path:
        source /= step
    return source


def _unmask_span(span: tuple[int, int], masked: str, text: str) -> tuple[int, int] | None:
    """Map `span` from `masked` to the original `text`, by aligning the segments between placeholders in order."""
    boundaries = [0, *(boundary for match in _PLACEHOLDER.finditer(masked) for boundary in match.span()), len(masked)]
    mapped, cursor = list(span), 0
    for start, end in zip(boundaries[::2], boundaries[1::2], strict=True):
        segment = masked[start:end]
        offset = text.rfind(segment, cursor) if end == len(masked) else text.find(segment, cursor)
        if offset < 0:
            return None
        mapped = [
            offset + boundary - start if start <= boundary <= end else previous
            for boundary, previous in zip(span, mapped, strict=True)
        ]
        cursor = offset + len(segment)
    return (mapped[0], mapped[1]) if mapped[0] < mapped[1] else None
