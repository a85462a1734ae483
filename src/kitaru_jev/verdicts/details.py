"""`RowDetails`, and its codec. Kitaru's rows have no metadata field, so on a server the explanation carries them.

Stored explanations must stay readable: never reword a part, and never remove a pattern.
"""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import ConfigDict, Field, StrictBool, TypeAdapter, with_config

from kitaru_jev.params.model_names import STAND_IN_LIMIT_MESSAGE
from kitaru_jev.text import format_count, format_decimal, to_single_line
lazy from kitaru_jev.state import State

NOT_ASKED = "jev was not asked"
type HoldReason = Literal["undecided", "missing_evidence", "incomplete_recording", "may_not_apply"]
type _Probability = Annotated[float, Field(ge=0, le=1, strict=True)]


class Location(NamedTuple):
    """A part of the state that may show a failure. `name` is, for example, "sentence 2"."""

    name: str
    quote: str
    probability: float


class FindingAnswer(NamedTuple):
    """`p_yes` is None if the question was not asked. Without `can_pass`, every threshold rejects the finding."""

    id: Annotated[str, Field(min_length=1)]
    p_yes: _Probability | None
    can_pass: StrictBool = True


class StateCounts(NamedTuple):
    """How much of a session was masked in its state, or omitted from it."""

    masked_credentials: int = 0
    masked_personal_data: int = 0
    replaced_blobs: int = 0
    omitted_items: int = 0
    omitted_calls: int = 0

    @classmethod
    def from_state(cls, state: State) -> Self:
        masked = len(state.masked_credentials), len(state.masked_personal_data)
        return cls(*masked, state.blob_count, len(state.left_out), state.omitted_call_count)


_NO_COUNTS = StateCounts()


@with_config(ConfigDict(extra="forbid"))
@dataclass(slots=True, unsafe_hash=True)
class RowDetails:
    """What a row records besides its score, value and verdict. Never mutate one: `frozen` is only too slow to build."""

    model: str | None = None
    # The sentences that state the answer and the verdict, for display only.
    statements: tuple[str, ...] = ()
    # Why the row is held, or would be held if it had not failed.
    hold_reason: HoldReason | None = None
    locations: tuple[Location, ...] = ()
    findings: tuple[FindingAnswer, ...] = ()
    counts: StateCounts = _NO_COUNTS
    long_context: bool = False
    # These two cover the session, so all of its rows repeat them.
    request_count: int = 1
    input_tokens: int = 0
    # If False, the other fields hold only the parts that were recognized.
    is_decoded: StrictBool = True

    @classmethod
    def from_explanation(cls, explanation: str | None) -> RowDetails:
        """Decode an explanation of this package or of kitaru-typesafe-evaluator."""
        return cls.from_stored(None, explanation)

    @classmethod
    def from_stored(cls, stored: object, explanation: str | None) -> RowDetails:
        """Decode a results line's `details` field, if not None. Where `explanation` differs, the stricter applies."""
        # Without the token count, most explanations repeat, and their rows share the decoded values.
        prefix, _, last_part = (explanation or "").rpartition(_SEPARATOR)
        usage = _decode_usage(last_part) if prefix else None
        fields, json_fields = _decode_parts(explanation or "", False) if usage is None else _decode_parts(prefix, True)
        decoded = cls(**fields, **usage or {})
        if stored is None or stored == json_fields | (usage or {}):
            return decoded
        try:
            details: RowDetails = _get_adapter(RowDetails).validate_python(stored)
        except ValueError:
            return replace(decoded, is_decoded=False)
        return replace(
            details,
            hold_reason=max(details.hold_reason, decoded.hold_reason, key=_HOLD_REASONS_BY_STRICTNESS.index),
            is_decoded=details.is_decoded and decoded.is_decoded and details.findings == decoded.findings,
        )

    def to_explanation(self, *, with_findings: bool = True) -> str:
        requests = "request" if self.request_count == 1 else format_count(self.request_count, "request")
        parts = (
            self.model,
            *self.statements,
            _encode_locations(self.locations),
            _encode_findings(self.findings) if with_findings else "",
            *_encode_counts(self.counts),
            _LONG_CONTEXT if self.long_context else "",
            f"{requests} of {format_count(self.input_tokens, 'token')}" if self.input_tokens else "",
        )
        return _SEPARATOR.join(to_single_line(part).replace("·", "-") for part in parts if part)

    def to_dict(self) -> dict[str, Any]:
        """Return the `details` field of a results line, without defaults."""
        fields = _omit_defaults(self, _NO_DETAILS, self.__dataclass_fields__)
        if self.statements:
            fields["statements"] = list(self.statements)
        if "counts" in fields:
            fields["counts"] = _omit_defaults(self.counts, _NO_COUNTS, StateCounts._fields)
        for name in fields.keys() & {"locations", "findings"}:
            fields[name] = [item._asdict() for item in fields[name]]
        return fields

    def without_verdict(self) -> RowDetails:
        """Return the details that still apply after other thresholds have changed the verdict."""
        return RowDetails(locations=self.locations, long_context=self.long_context, is_decoded=self.is_decoded)

    @property
    def reasons(self) -> list[str]:
        """The sentences that explain the verdict, without those that only compare the score with a threshold."""
        statements = [text for text in self.statements if not text.startswith(("pass: ", "fail: p(", "held: p("))]
        omissions = _encode_counts(self.counts._replace(masked_credentials=0, masked_personal_data=0))
        return [*statements, *omissions, *([_LONG_CONTEXT] if self.long_context else [])]

    @property
    def is_stand_in_refusal(self) -> bool:
        """Whether the stand-in rejected the request as too large. Such a row has no `model`."""
        return self.model is None and any(STAND_IN_LIMIT_MESSAGE in text for text in self.statements)


def describe_missing_fields(fields: Sequence[str]) -> str:
    return f"{', '.join(fields)} {'is' if len(fields) == 1 else 'are'} missing"


def describe_incomplete_recording(gaps: Iterable[str]) -> str:
    return f"the recording is incomplete: {', '.join(sorted(set(gaps)))}"


_NO_DETAILS = RowDetails()
_SEPARATOR = " · "
_LONG_CONTEXT = "long context"
_FINDINGS_PREFIX = "p(yes) by finding: "
_HOLD_REASONS_BY_STRICTNESS = (None, "undecided", "missing_evidence", "incomplete_recording", "may_not_apply")
# The noun and the rest of the sentence, for each field of `StateCounts`.
_COUNT_PHRASES = (
    ("credential", "masked"),
    ("piece", "of personal data masked"),
    ("blob", "replaced by a size marker"),
    ("item", "left out"),
    ("tool call", "left out"),
)
_NUMBER, _COUNT = r"\d+(?:\.\d+)?(?:e-\d+)?", r"\d[\d,]{0,18}"
_PROBABILITY = rf"p\((?:yes|no)\)={_NUMBER}"
_LOCATION = rf'("(?:[^"\\]|\\.)*") \(p=({_NUMBER}), ([a-z]+ \d+)\)'
_USAGE = re.compile(rf"(?:request|(?P<request_count>{_COUNT}) requests) of (?P<input_tokens>{_COUNT}) tokens?")
_NO_MODEL = re.compile(rf"{NOT_ASKED}|unavailable: .*|The '\w+' state of this session is over jev's input limit\..*")
# Each kind of part after the model, in the order of an explanation.
_PART_PATTERNS = {
    "score": (
        rf"{_PROBABILITY}|(?:chose .+ with |score={_NUMBER} on 0 to \d+ with )?confidence={_NUMBER}(?: \(p\(.+\))?"
        rf"|\d+ of {_COUNT} (?:findings? accepted at p\((?:yes|no)\)|objectives? detected at confidence) >= {_NUMBER}"
        r"(?:; .+)?|no score: the output has .+"
    ),
    "verdict": (
        rf"pass: {_PROBABILITY} is at or above {_NUMBER}|fail: {_PROBABILITY} is at or below {_NUMBER}"
        rf"|pass: .+ is in pass_when|fail: .+ is not in pass_when|not applicable: \S+ has {_PROBABILITY}"
        rf"|(?:pass: at or above|fail: below) the floor of {_NUMBER}"
    ),
    "undecided": rf"held: (?:(?:{_PROBABILITY} is )?between {_NUMBER} and|confidence is under) {_NUMBER}",
    "may_not_apply": r"held: may not apply, .+",
    "missing_evidence": r"(?:held: )?[a-z_, ]+ (?:is|are) missing",
    "incomplete_recording": r"(?:held: )?the recording is incomplete: .+",
    "locations": rf"where: {_LOCATION}(?:; {_LOCATION})*",
    "findings": rf"{re.escape(_FINDINGS_PREFIX)}.+",
    **{
        name: rf"{_COUNT} {noun}s? {rest}"
        for name, (noun, rest) in zip(StateCounts._fields, _COUNT_PHRASES, strict=True)
    },
    "long_context": _LONG_CONTEXT,
}
_PART_RANKS = {kind: rank for rank, kind in enumerate(_PART_PATTERNS)}


def _encode_locations(locations: Sequence[Location]) -> str:
    items = [
        f"{json.dumps(to_single_line(quote), ensure_ascii=False)} (p={format_decimal(probability)}, {name})"
        for name, quote, probability in locations
    ]
    return f"where: {'; '.join(items)}" if items else ""


def _encode_findings(answers: Sequence[FindingAnswer]) -> str:
    """The separator is escaped, so that an id cannot end this part and still decodes unchanged."""
    items = [answer[:2] if answer.can_pass else answer for answer in answers]
    text = json.dumps(items, ensure_ascii=False, separators=(",", ":")).replace("·", r"\u00b7")
    return _FINDINGS_PREFIX + text if items else ""


def _encode_counts(counts: StateCounts) -> list[str]:
    phrases = zip(counts, _COUNT_PHRASES, strict=True)
    return [f"{format_count(count, noun)} {rest}" for count, (noun, rest) in phrases if count]


def _omit_defaults(value: object, default: object, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(value, name) for name in names if getattr(value, name) != getattr(default, name)}


@lru_cache(maxsize=4096)
def _decode_usage(part: str) -> dict[str, Any] | None:
    if not (match := _USAGE.fullmatch(part)):
        return None
    return {name: _parse_count(count) for name, count in match.groupdict().items() if count}


@lru_cache(maxsize=1024)
def _decode_parts(text: str, has_usage: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return fields of `RowDetails`, and their JSON form. An unknown, repeated or misplaced part is undecodable."""
    parts = text.split(_SEPARATOR) if text else []
    fields: dict[str, Any] = {}
    statements, counts, previous_rank = [], {}, -1
    if parts and _NO_MODEL.fullmatch(parts[0]):
        statements.append(parts.pop(0))
    elif len(parts) + has_usage > 1:
        fields["model"] = parts.pop(0) or None
    for part in parts:
        kind = match.lastgroup if (match := _compile_part_pattern().fullmatch(part)) else None
        if kind is None or _PART_RANKS[kind] <= previous_rank:
            fields["is_decoded"] = False
        previous_rank = _PART_RANKS[kind] if kind else previous_rank
        if kind in ("locations", "findings"):
            try:
                fields[kind] = _decode_locations(part) if kind == "locations" else _decode_findings(part)
            except ValueError:
                fields["is_decoded"] = False
        elif kind in StateCounts._fields:
            counts[kind] = _parse_count(part.partition(" ")[0])
        elif kind == "long_context":
            fields[kind] = True
        else:
            statements.append(part)
            if kind in _HOLD_REASONS_BY_STRICTNESS:
                fields["hold_reason"] = max(kind, fields.get("hold_reason"), key=_HOLD_REASONS_BY_STRICTNESS.index)
    if text and not statements:  # any text can be a model name, including a statement that lost its separator
        fields["is_decoded"] = False
    fields |= {"statements": tuple(statements)} | ({"counts": StateCounts(**counts)} if counts else {})
    return fields, RowDetails(**fields).to_dict()


def _decode_locations(part: str) -> tuple[Location, ...]:
    matches = re.findall(_LOCATION, part)
    return tuple(Location(name, json.loads(quote), float(probability)) for quote, probability, name in matches)


def _decode_findings(part: str) -> tuple[FindingAnswer, ...]:
    return tuple(_get_adapter(list[FindingAnswer]).validate_json(part.removeprefix(_FINDINGS_PREFIX)))


def _parse_count(text: str) -> int:
    return int(text.replace(",", ""))


# These two are built on first use, because a worker only encodes.
@cache
def _compile_part_pattern() -> re.Pattern[str]:
    return re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _PART_PATTERNS.items()))


@cache
def _get_adapter(target_type: type) -> TypeAdapter[Any]:
    return TypeAdapter(target_type)
