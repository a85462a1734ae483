"""Extract the findings and the report from a run, and give each finding its cited evidence and its peers."""

import heapq
import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from kitaru.json_pointer import resolve_json_pointer

from kitaru_jev.errors import InputError
from kitaru_jev.findings.params import DEFAULT_FINDINGS_POINTER, FindingsParams
from kitaru_jev.text import OrderedFields, is_blank, iter_strings, to_single_line
lazy from kitaru_jev.masking import mask
lazy from kitaru_jev.transcript import extract_reply

MAX_ID_LENGTH = 60
MAX_WRAPPER_DEPTH = 8
MAX_PEER_COUNT = 5
# A token in more findings than this does not identify a duplicate.
MAX_DOCUMENT_FREQUENCY = 200
MAX_FIELD_LENGTH = 1500
MAX_TOKENIZED_EVIDENCE_LENGTH = 2000
# Scripts without spaces are tokenized into character bigrams.
_TOKEN = re.compile(r"(?=([\u0e00-\u0e7f\u3040-\u9fff]{2}))|([^\W\u0e00-\u0e7f\u3040-\u9fff]+)")
_RUN_FIELDS = ("findings", "objectives", "report")
_CITATION_KEYS = ("evidence_ids", "evidence_id", "evidence_refs")
_EVIDENCE_ID = re.compile(r"(?!\w+://)[\w./:#-]{1,64}", re.ASCII)
_JSON_TEXT = re.compile(r"\s*(?:```\w*\s*)?([\[{].*[\]}])\s*(?:```\s*)?", re.S)

# The keys are `id`, `finding`, `evidence` and `missing`, which lists the cited ids that have no evidence.
type FindingEntry = dict[str, Any]


@dataclass(frozen=True)
class AgentRun:
    """One run of an agent, from any route.

    `evidence` overrides the run's shared evidence, and `default_evidence` applies if it has none. `unsent` is the rest
    of the recording, which may identify a credential that the findings repeat.
    """

    params: FindingsParams
    inputs: Any
    outputs: Any
    objectives: Any = None
    evidence: Any = None
    default_evidence: Any = None
    unsent: Any = None

    @cached_property
    def entries(self) -> list[FindingEntry] | None:
        """None if the output has no list of findings, which differs from an empty list."""
        findings = _find_value(self.outputs, self.params.findings)
        if findings is None and self.params.findings == DEFAULT_FINDINGS_POINTER:
            content = _unwrap_payload(self.outputs)
            findings = content if isinstance(content, list) and not any(map(_is_message, content)) else None
        if findings is None:
            return None
        return _build_entries(findings, next((item for item in self._iter_shared_evidence() if item is not None), None))

    @property
    def report(self) -> Any:
        if self.params.report is None:
            return get_run_field(self.outputs, "report")
        return _find_value(self.outputs, self.params.report)

    def _iter_shared_evidence(self) -> Iterator[Any]:
        yield self.evidence
        if self.params.evidence is not None:
            yield _find_value(self.outputs, self.params.evidence)
            return
        yield _find_value(self.outputs, f"{self.params.findings.rpartition('/')[0]}/evidence")
        yield _find_value(self.outputs, "/evidence")
        yield resolve_pointer(self.inputs, "/evidence")
        yield self.default_evidence


def resolve_pointer(payload: Any, pointer: str) -> Any:
    """Resolve a JSON pointer, decoding any JSON text on its path. Return None if it does not resolve."""
    for token in pointer.split("/")[1:]:
        payload = resolve_json_pointer(_decode_json_text(payload), f"/{token}")[1]
    return _decode_json_text(payload)


def get_run_field(payload: Any, name: str) -> Any:
    """Return field `name` if `payload` is a run, that is, has any of `_RUN_FIELDS`. Otherwise return its content."""
    for layer in _iter_layers(payload):
        if isinstance(layer, dict) and not layer.keys().isdisjoint(_RUN_FIELDS):
            return _find_value(layer, f"/{name}")
    return layer


def has_severity(entry: FindingEntry) -> bool:
    return not is_blank(entry["finding"].get("severity"))


def assign_unique_ids(entries: list[FindingEntry]) -> list[str]:
    """Return the ids that rows and labels use for masked `entries`. An ambiguous id gets its position as a suffix."""
    names = [" ".join(to_single_line(str(entry["id"]))[:MAX_ID_LENGTH].split()).lstrip("' ") for entry in entries]
    name_counts = Counter(name.casefold() for name in names)
    ids = []
    for number, name in enumerate(names, 1):
        # An id that already ends like a suffix could collide with another finding's.
        is_unambiguous = name and name_counts[name.casefold()] == 1 and not re.search(r"#\d+$", name)
        ids.append(name if is_unambiguous or name == f"#{number}" else f"{name}#{number}")
    return ids


def select_peers(entries: list[FindingEntry]) -> list[list[int]]:
    """Return, for each entry, the indexes of the earlier entries that share its rarest tokens.

    Only earlier entries are compared, so the first of two duplicates is the original and only the second is rejected.
    """
    token_lists = [_tokenize_entry(entry) for entry in entries]
    frequencies = Counter(token for tokens in token_lists for token in tokens)
    weights = {token: math.log(1 + len(entries) / count) for token, count in frequencies.items()}
    norms = [math.sqrt(math.fsum(weights[token] for token in tokens)) or 1 for tokens in token_lists]
    postings: defaultdict[str, list[int]] = defaultdict(list)
    first_index_by_claim: dict[str, int] = {}
    peers = []
    for index, tokens in enumerate(token_lists):
        similarity: defaultdict[int, float] = defaultdict(float, dict.fromkeys(range(index)[-MAX_PEER_COUNT:], 0.0))
        for token in tokens:
            if frequencies[token] <= MAX_DOCUMENT_FREQUENCY:
                for other in postings[token]:
                    similarity[other] += weights[token] / norms[other]
                postings[token].append(index)
        if (original := first_index_by_claim.setdefault(_get_claim(entries[index]), index)) != index:
            similarity[original] = math.inf
        peers.append(sorted(heapq.nlargest(MAX_PEER_COUNT, similarity, key=similarity.__getitem__)))
    return peers


def summarize_findings(entries: list[FindingEntry]) -> list[dict[str, Any]]:
    """Return each finding with long fields truncated, and with its evidence only if another has the same claim."""
    claim_counts = Counter(map(_get_claim, entries))
    summaries = []
    for entry in entries:
        evidence = {"evidence": entry["evidence"]} if claim_counts[_get_claim(entry)] > 1 and entry["evidence"] else {}
        summaries.append({key: _truncate_field(value) for key, value in (entry["finding"] | evidence).items()})
    return summaries


def _build_entries(findings: Any, shared_evidence: Any) -> list[FindingEntry]:
    if not isinstance(findings, list):
        raise InputError(f"The findings must be a list, not {type(findings).__name__}.")
    evidence_by_id = _index_evidence(shared_evidence)
    entries = [_build_entry(number, finding, evidence_by_id) for number, finding in enumerate(findings, 1)]
    if evidence_by_id is None and not is_blank(shared_evidence) and any(entry["missing"] for entry in entries):
        raise InputError('The shared evidence must be a map by id, or a list of objects that have an "id".')
    return entries


def _index_evidence(evidence: Any) -> dict[str, Any] | None:
    if not isinstance(evidence, list) or not all(isinstance(item, dict) and "id" in item for item in evidence):
        return evidence if isinstance(evidence, dict) else None
    if duplicates := [name for name, count in Counter(str(item["id"]) for item in evidence).items() if count > 1]:
        raise InputError(f"The shared evidence has the id {mask(duplicates[0]).value!r} twice. Make the ids unique.")
    return {str(item["id"]): {key: value for key, value in item.items() if key != "id"} for item in evidence}


def _build_entry(number: int, finding: Any, evidence_by_id: dict[str, Any] | None) -> FindingEntry:
    if is_blank(finding) or not isinstance(finding, dict | str):
        raise InputError(f"Finding {number} must be an object or text that is not blank.")
    fields = dict(finding) if isinstance(finding, dict) else {"claim": finding}
    citations, evidence = [item for key in _CITATION_KEYS for item in _to_list(fields.pop(key, None))], list[Any]()
    for item in _to_list(fields.pop("evidence", None)):
        (citations if evidence_by_id is not None and _is_citation(item, evidence_by_id) else evidence).append(item)
    citation_objects = (item if isinstance(item, dict) else {"id": item} for item in citations)
    missing = []
    for name, citation in {str(item.get("id")): item for item in citation_objects}.items():
        if is_blank(content := (evidence_by_id or {}).get(name)):
            missing.append(name)
        else:
            evidence.append({**citation, "id": name, "content": content})
    finding_id = f"#{number}" if is_blank(fields.get("id")) else str(fields["id"])
    return OrderedFields(id=finding_id, finding=fields, evidence=evidence, missing=missing)


def _to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if is_blank(value) else [value]


def _is_citation(item: Any, evidence_by_id: dict[str, Any]) -> bool:
    """A single word, or an object that references the shared evidence, is a citation. The rest is inline evidence."""
    if isinstance(item, dict):
        return "id" in item and (str(item["id"]) in evidence_by_id or len(item) == 1)
    return isinstance(item, str | int) and bool(str(item) in evidence_by_id or _EVIDENCE_ID.fullmatch(str(item)))


def _find_value(payload: Any, pointer: str) -> Any:
    """Resolve `pointer` in the outermost layer that has a value for it. An empty pointer means the innermost layer."""
    if not pointer:
        return _unwrap_payload(payload)
    values = (resolve_pointer(layer, pointer) for layer in _iter_layers(payload))
    return next((value for value in values if value is not None), None)


def _is_message(item: Any) -> bool:
    """A history without a reply stays a list, and must not be graded as a list of findings."""
    return isinstance(item, dict) and "content" in item and item.get("role") in ("system", "user", "assistant", "tool")


def _unwrap_payload(payload: Any) -> Any:
    return [*_iter_layers(payload)][-1]


def _iter_layers(payload: Any) -> Iterator[Any]:
    """Yield `payload`, then the content of each wrapper: LangSmith's {"output": ...}, a message or a history."""
    for _ in range(MAX_WRAPPER_DEPTH):
        yield (payload := _decode_json_text(payload))
        is_langsmith_output = isinstance(payload, dict) and payload.keys() == {"output"}
        content = payload["output"] if is_langsmith_output else extract_reply(payload)
        if content == payload:
            return
        payload = content


def _decode_json_text(value: Any) -> Any:
    """A model's structured output is often recorded as JSON text, with or without a code fence."""
    if isinstance(value, str) and (match := _JSON_TEXT.fullmatch(value)):
        with suppress(ValueError):
            return json.loads(match[1])
    return value


def _get_claim(entry: FindingEntry) -> str:
    fields = {key: value for key, value in entry["finding"].items() if key not in ("id", "severity")}
    return " ".join(iter_strings(fields)).lower()


def _tokenize_entry(entry: FindingEntry) -> list[str]:
    evidence = " ".join(iter_strings(entry["evidence"]))[:MAX_TOKENIZED_EVIDENCE_LENGTH].lower()
    matches = _TOKEN.findall(f"{_get_claim(entry)} {evidence}")
    return sorted({bigram or (word[:7] if word.isalpha() else word) for bigram, word in matches})


def _truncate_field(value: Any) -> Any:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    excess = len(text) - MAX_FIELD_LENGTH
    return value if excess <= 0 else f"{text[:MAX_FIELD_LENGTH]} [{excess:,} more characters]"
