"""The view of a state: its messages and tool calls as text entries, with the locations of failures marked."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, Literal, NamedTuple

lazy from kitaru.task.evaluator import SessionView

from kitaru_jev.params.model import Params, RequestParams
from kitaru_jev.state import State, build_state
from kitaru_jev.state.locations import StateLocation, find_quoted_location
from kitaru_jev.text import is_blank, to_single_line
from kitaru_jev.transcript import Recording, ToolCall
from kitaru_jev.verdicts.details import Location

type Role = Literal["system", "user", "assistant", "tool", "answer", "other"]
# A state field, with the index of one item if the field is a list.
type _ItemKey = tuple[str, object]
_ROLES: dict[str, Role] = {"system": "system", "user": "user", "assistant": "assistant"}
_MARK_CONTEXT_LENGTH, _MAX_VISIBLE_MARK_LENGTH = 160, 1200
_MIN_FOLD_LENGTH, _MAX_WORD_LENGTH = 60, 20


class Mark(NamedTuple):
    """The character range of an entry's text where `question` located its failure."""

    start: int
    end: int
    question: str
    probability: float


class Segment(NamedTuple):
    """A substring of an entry's text, with the questions that mark it. A fold is a segment that may be hidden."""

    text: str
    questions: tuple[str, ...] = ()
    is_fold: bool = False


class Entry(NamedTuple):
    role: Role
    title: str
    text: str
    marks: Sequence[Mark] = ()

    def split_segments(self, max_length: int | None = None) -> list[Segment]:
        """Split the text at its marks and folds. Beyond `max_length`, all but its ends and marks is folded."""
        folds = [] if max_length is None else self._find_folds(max_length)
        spans = [*folds, *((mark.start, mark.end) for mark in self.marks)]
        offsets = sorted({0, len(self.text), *(offset for span in spans for offset in span)})
        return [
            Segment(
                self.text[start:end],
                tuple(dict.fromkeys(mark.question for mark in self.marks if mark.start <= start < mark.end)),
                any(fold_start <= start < fold_end for fold_start, fold_end in folds),
            )
            for start, end in pairwise(offsets)
        ]

    def _find_folds(self, max_length: int) -> list[tuple[int, int]]:
        length, context = len(self.text), _MARK_CONTEXT_LENGTH
        visible_spans = [(0, max_length * 3 // 4), (length - max_length // 4, length)]
        for start, end, *_ in self.marks:
            visible_spans.append((start - context, min(end, start + max(max_length, _MAX_VISIBLE_MARK_LENGTH))))
            visible_spans.append((max(start, end - context), end + context))
        folds, offset = [], 0
        for start, end in sorted(visible_spans):
            if min(start, length) - offset >= _MIN_FOLD_LENGTH:
                folds.append(self._shrink_to_word_boundaries(offset, start))
            offset = max(offset, end)
        return folds

    def _shrink_to_word_boundaries(self, start: int, end: int) -> tuple[int, int]:
        starts = (offset for offset in range(start, start + _MAX_WORD_LENGTH) if self.text[offset].isspace())
        ends = (offset for offset in range(end, end - _MAX_WORD_LENGTH, -1) if self.text[offset - 1].isspace())
        return next(starts, start), next(ends, end)


def build_full_state(session: SessionView, params: RequestParams) -> State:
    """Return the full conversation with the masking of `params`, whichever fields `params` sends to jev."""
    options = Params.model_construct(questions={}, state="conversation", redact=params.redact, compact=params.compact)
    return build_state(Recording.from_view(session), options)


def build_entries(state: State, locations: Mapping[str, Sequence[Location]] | None = None) -> list[Entry]:
    """List the items of `state` chronologically, and mark the first of each question's `locations`."""
    matches: defaultdict[_ItemKey, list[tuple[StateLocation, str, float]]] = defaultdict(list)
    for question, candidates in (locations or {}).items():
        if candidates and (match := find_quoted_location(candidates[0].name, candidates[0].quote, state)):
            index = None if match.field == "final_answer" else match.path[0]
            matches[match.field, index].append((match, question, candidates[0].probability))
    entries = []
    for role, title, value, keys in _iter_items(state):
        text = _format_tool_call(value) if role == "tool" else "\n".join(format_outline(value))
        marks = [Mark(*_find_span(match, value, text), name, p) for key in keys for match, name, p in matches[key]]
        entries.append(Entry(role, title, text, marks))
    return entries


def format_outline(value: Any, indent: str = "") -> Iterator[str]:
    """Yield `value` as indented lines. Strings keep their line breaks, and are not quoted."""
    if not isinstance(value, dict | list) or not value:
        yield from (indent + line for line in ("(none)" if is_blank(value) else str(value)).split("\n"))
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value, 1):
        label = f"{indent}{to_single_line(str(key))}{':' if isinstance(value, dict) else '.'}"
        lines = list(format_outline(item, indent + "  "))
        yield from [f"{label} {lines[0].lstrip()}"] if len(lines) == 1 else [label, *lines]


def _iter_items(state: State) -> Iterator[tuple[Role, str, Any, list[_ItemKey]]]:
    """Yield each item's role, title, value and keys. The last reply has two keys if it is also the final answer."""
    fields = state.fields
    messages = fields.get("conversation", ())
    if not is_blank(fields.get("system_prompt")):
        yield "system", "system prompt", fields["system_prompt"], []
    if "request" in fields and not any(message["role"] == "user" for message in messages):
        yield "user", "request", fields["request"], []
    if "model_messages" in fields:
        yield "other", "model messages", fields["model_messages"], []
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    has_answer = "final_answer" in fields
    is_answer_last_reply = has_answer and replies and messages[replies[-1]]["content"] == fields["final_answer"]
    iterators = {"tool_calls": enumerate(fields.get("tool_calls", ())), "conversation": enumerate(messages)}
    for event in (event for turn in (state.transcript.turns if state.transcript else ()) for event in turn.events):
        field = "tool_calls" if isinstance(event, ToolCall) else "conversation"
        index, item = next(iterators[field], (0, None))
        if item is None:
            continue
        if field == "tool_calls":
            yield "tool", item["tool"] + (f" (by {item['agent']})" if "agent" in item else ""), item, [(field, index)]
        elif is_answer_last_reply and index == replies[-1]:
            yield "answer", "final answer", item["content"], [(field, index), ("final_answer", None)]
        else:
            yield _ROLES.get(item["role"], "other"), item["role"], item["content"], [(field, index)]
    if has_answer and not is_answer_last_reply:
        yield "answer", "final answer", fields["final_answer"], [("final_answer", None)]


def _format_tool_call(call: dict[str, Any]) -> str:
    is_visible = {
        "arguments": not is_blank(call["arguments"]),
        "result": not is_blank(call["result"]) or not call["error"],
        "error": bool(call["error"]),
    }
    return "\n".join(
        f"{name}: {value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)}"
        for name, value in ((name, call[name]) for name in is_visible if is_visible[name])
    )


def _find_span(location: StateLocation, value: Any, text: str) -> tuple[int, int]:
    if location.span:
        return location.span
    if location.field != "final_answer" or not location.path:
        return 0, len(text)
    # A state contains no NUL, so substituting one for the field reveals the field's offsets in `text`.
    before, _, after = "\n".join(format_outline(_replace_with_nul(value, location.path))).partition("\0")
    return text.rfind("\n", 0, len(before)) + 1, len(text) - len(after)


def _replace_with_nul(value: Any, path: Sequence[str | int]) -> Any:
    if not path:
        return "\0"
    copy = value.copy()
    copy[path[0]] = _replace_with_nul(value[path[0]], path[1:])
    return copy
