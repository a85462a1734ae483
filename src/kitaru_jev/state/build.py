"""Build the state that is sent to jev: select a view's fields, mask secrets, replace blobs and order keys."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kitaru_jev.errors import MAX_REQUEST_BYTES, OVERSIZED_STATE_MESSAGE, TooLargeError
from kitaru_jev.masking import mask
from kitaru_jev.params.model import REFERENCE_FIELD, Params, RequestParams
from kitaru_jev.state.compaction import compact_history
from kitaru_jev.text import OrderedFields, get_ordered_keys, iter_strings, normalize_jsonb_number
from kitaru_jev.transcript import Recording, ToolCall, Transcript, TranscriptNote, Utterance, build_transcript

# Evidence comes first: a reply that precedes its evidence biases jev more.
_EVIDENCE_FIELDS = "system_prompt", "request", "conversation", "model_messages", "tool_calls", REFERENCE_FIELD
_FIELD_ORDER = *_EVIDENCE_FIELDS, "final_answer"

# The API accepts 64 nesting levels, counted from the root of the request.
_MAX_DEPTH = 60
_MIN_BLOB_LENGTH = 200
_SURROGATE = re.compile(r"[\ud800-\udfff]")
# Base64 on one line, or wrapped in lines of at least 60 characters.
_BASE64 = re.compile(
    r"(?<![\w+/\\-])(?:\\n)?+([\w+/-]{60,}+(?:(?:\r?\n|\\n)[\w+/-]{60,}+)*+={0,2})|(?<=\\n)([\w+/-]{200,}+={0,2})",
    re.ASCII,
)
_BINARY_KEY = re.compile(r"base64|b64|encrypted|signature|^data$|^blob$|^bytes$", re.I)


@dataclass(frozen=True)
class State:
    """The `fields` that are sent, and a record of what was masked or omitted.

    `masked_*` have one placeholder per distinct value. `gaps` is content that the recorder dropped, and `left_out` is
    recorded content that is not in `fields`. `omitted_call_count` counts the calls excluded by the `tools` param.
    """

    fields: dict[str, Any]
    masked_credentials: tuple[str, ...] = ()
    masked_personal_data: tuple[str, ...] = ()
    blob_count: int = 0
    transcript: Transcript | None = None
    gaps: Sequence[TranscriptNote] = ()
    left_out: Sequence[TranscriptNote] = ()
    omitted_call_count: int = 0


def build_state(recording: Recording, params: Params, extra: Mapping[str, Any] | None = None) -> State:
    """Build the state of `recording`. `extra` adds fields from outside the recording, which are masked with it."""
    extra = extra or {}
    try:
        transcript, omitted_count = _filter_tool_calls(params.tools, build_transcript(recording))
        view = {**_build_view(transcript, params), **extra}
        fields = {name: view[name] for name in _FIELD_ORDER if name in params.fields or name in extra}
        state = sanitize_fields(fields, params, unsent=recording.list_payloads())
    except RecursionError:
        raise TooLargeError("The session is nested hundreds of levels deep, so it was not sent.") from None
    has_prompts = not fields.keys().isdisjoint(("system_prompt", "conversation"))
    gaps = [*transcript.gaps, *(transcript.system_prompt_gaps if has_prompts else ())]
    left_out = [*transcript.left_out, *([] if "conversation" in fields else _list_unknown_messages(transcript))]
    return replace(state, transcript=transcript, gaps=gaps, left_out=left_out, omitted_call_count=omitted_count)


def sanitize_fields(fields: dict[str, Any], params: RequestParams, unsent: object = None) -> State:
    """Return the state for `fields`. A credential that is identified only in `unsent` is masked in `fields` too."""
    _check_size(fields, params.compact)
    masked, sanitizer = mask(OrderedFields(fields), params.redact, unsent), _Sanitizer(params.compact)
    sanitized = sanitizer.sanitize_value(masked.value, "", 0)
    return State(sanitized, masked.credentials, masked.personal_data, sanitizer.blob_count)


def _filter_tool_calls(tools: list[str] | None, transcript: Transcript) -> tuple[Transcript, int]:
    """Return `transcript` with only the calls to `tools`, and the number of calls removed."""
    if tools is None:
        return transcript, 0
    turns = [
        turn._replace(events=[event for event in turn.events if isinstance(event, Utterance) or event.tool in tools])
        for turn in transcript.turns
    ]
    omitted_count = sum(len(turn.events) for turn in transcript.turns) - sum(len(turn.events) for turn in turns)
    return transcript._replace(turns=turns), omitted_count


def _build_view(transcript: Transcript, params: Params) -> dict[str, Any]:
    events = [(turn.number, event) for turn in transcript.turns for event in turn.events]
    has_turns = params.state == "conversation"
    messages = [(turn, event) for turn, event in events if isinstance(event, Utterance)]
    tool_calls = [(turn, event) for turn, event in events if isinstance(event, ToolCall)]
    view = {
        "system_prompt": transcript.system_prompt.value,
        "request": transcript.request.value,
        "conversation": [OrderedFields(turn=turn, role=item.role, content=item.content) for turn, item in messages],
        "tool_calls": [_serialize_tool_call(call, turn if has_turns else None) for turn, call in tool_calls],
        "final_answer": transcript.answer.value,
    }
    if "model_messages" in params.fields:
        calls = [call._asdict() for call in transcript.model_calls]
        view["model_messages"] = list(map(OrderedFields, compact_history(calls) if params.compact else calls))
    return view


def _serialize_tool_call(call: ToolCall, turn: int | None) -> OrderedFields:
    entry = OrderedFields(tool=call.tool, arguments=call.arguments, result=call.result, error=call.error)
    entry.update({key: value for key, value in (("agent", call.agent), ("turn", turn)) if value is not None})
    return entry


def _list_unknown_messages(transcript: Transcript) -> list[TranscriptNote]:
    utterances = (event for turn in transcript.turns for event in turn.events if isinstance(event, Utterance))
    return [TranscriptNote("an item among the messages", item.source) for item in utterances if item.role == "unknown"]


def _check_size(fields: dict[str, Any], compact: bool) -> None:
    """Raise TooLargeError before spending time on masking. With `compact`, blobs do not count towards the size."""
    long_texts = [text for text in iter_strings(fields) if len(text) >= _MIN_BLOB_LENGTH]
    size = sum(map(len, long_texts))
    for text in long_texts if compact and size > MAX_REQUEST_BYTES else ():
        size -= sum(end - start for start, end in _find_blobs(text, "data"))
    if size > MAX_REQUEST_BYTES:
        raise TooLargeError(OVERSIZED_STATE_MESSAGE)


class _Sanitizer:
    def __init__(self, compact: bool) -> None:
        self.blob_count = 0
        self._compact = compact

    def sanitize_value(self, value: Any, parent_key: str, depth: float) -> Any:
        if isinstance(value, str):
            if self._compact and len(value) >= _MIN_BLOB_LENGTH:
                value = self._replace_blobs(value, parent_key)
            return _replace_invalid_characters(value)
        if depth >= _MAX_DEPTH and isinstance(value, dict | list):
            return json.dumps(self.sanitize_value(value, parent_key, -math.inf), ensure_ascii=False)
        if isinstance(value, list):
            return [self.sanitize_value(item, parent_key, depth + 1) for item in value]
        if isinstance(value, dict):
            fields: dict[str, Any] = {}
            for key in get_ordered_keys(value):
                sanitized_key = _replace_invalid_characters(key)
                while sanitized_key in fields:  # two keys that differ only in an invalid character
                    sanitized_key += "_"
                fields[sanitized_key] = self.sanitize_value(value[key], key, depth + 1)
            return fields
        if not isinstance(value, float):
            return value
        if math.isnan(value):
            return None
        return normalize_jsonb_number(value) if math.isfinite(value) else json.dumps(value)

    def _replace_blobs(self, text: str, parent_key: str) -> str:
        segments, offset = list[str](), 0
        for start, end in _find_blobs(text, parent_key):
            segments += text[offset:start], f"[binary data, {end - start:,} characters]"
            offset = end
            self.blob_count += 1
        return "".join([*segments, text[offset:]])


def _replace_invalid_characters(text: str) -> str:
    if text.isascii() and "\0" not in text:
        return text
    return _SURROGATE.sub("\N{REPLACEMENT CHARACTER}", text.replace("\0", "\N{SYMBOL FOR NULL}"))


def _find_blobs(text: str, parent_key: str) -> Iterator[tuple[int, int]]:
    """Yield the offsets of encoded binary data in `text`. A `parent_key` such as `signature` declares it as binary."""
    for match in _BASE64.finditer(text):
        start, end = match.span(match.lastindex or 0)
        is_binary_field = end - start == len(text) and _BINARY_KEY.search(parent_key)
        is_declared = is_binary_field or text.endswith("base64,", 0, start)
        if end - start >= _MIN_BLOB_LENGTH and (is_declared or _is_binary(text[start : start + 2000])):
            yield start, end


def _is_binary(sample: str) -> bool:
    """Distinguish encoded bytes from a long path, slug, number, line of dashes or DNA sequence."""
    upper, lower, digits = (sum(map(predicate, sample)) for predicate in (str.isupper, str.islower, str.isdigit))
    is_hex = len(sample) >= 1000 and 0 < digits < len(sample) and re.fullmatch("[0-9a-fA-F]+", sample)
    return bool(is_hex) or (upper >= len(sample) / 5 and lower > 0 and digits + sample.count("/") > 0)
