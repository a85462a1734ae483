"""Mask JSON data in two passes: detect every secret, then replace all of its occurrences with a placeholder."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kitaru_jev.masking.credentials.assignments import find_assignments
from kitaru_jev.masking.credentials.formats import find_by_context, find_by_format, find_in_tables
from kitaru_jev.masking.personal_data import PRESET_DETECTORS, normalize_personal_data
from kitaru_jev.masking.spans import Detector, Span, SpansByText, TextBatch, get_regex, list_decodings
from kitaru_jev.masking.traversal import TextCollector, ValueAddress
from kitaru_jev.params.redact import parse_redact
from kitaru_jev.text import OrderedFields, get_ordered_keys

# Other occurrences of a secret are searched for only if its length is in this range.
_MIN_PROPAGATED_LENGTH, _MAX_PROPAGATED_LENGTH = 6, 4096
# Up to this count, each secret is searched for separately, which also finds it inside a word.
_MAX_SUBSTRING_SEARCH_COUNT = 32
# The lowest rank is the most specific. Kinds that are not listed, such as `aws-key`, have rank 0.
_KIND_RANKS = {"password": 1, "token": 1, "bearer-token": 1, "credential": 2, **dict.fromkeys(PRESET_DETECTORS, 3)}
# A single token, such as an id or a blob, cannot contain both a name and a value.
_MULTIPLE_TOKENS = r"(?s)[\w+/.-]*+={0,2}+."
_ALPHANUMERIC_RUN = r"[A-Za-z0-9]+"
_CONTEXT_DETECTORS = find_by_context, find_assignments, find_in_tables


class Masked(NamedTuple):
    """A masked `value`, with the placeholder of each distinct credential and each distinct item of personal data."""

    value: Any
    credentials: tuple[str, ...] = ()
    personal_data: tuple[str, ...] = ()
    # Whether a name or its context identifies a credential in `unsent`.
    has_unsent_credential: bool = False


def mask(value: Any, redact: bool | Sequence[str] = True, unsent: object = None) -> Masked:
    """Mask the JSON data `value` according to `redact`. A credential identified only in `unsent` is masked too."""
    if redact is False:
        return Masked(value)
    presets, patterns = parse_redact(redact)
    sent, context = TextCollector(value, is_sent=True), TextCollector(unsent, is_sent=False)
    batch = TextBatch(sent.texts)
    spans_by_text = _find_personal_data(sent, batch, presets)
    batch.find_spans((find_by_format, *_CONTEXT_DETECTORS), spans_by_text)
    context_texts = list(filter(get_regex(_MULTIPLE_TOKENS).match, context.texts - sent.texts))
    context_spans = TextBatch(context_texts).find_spans(_CONTEXT_DETECTORS)
    kinds_by_secret = _collect_secrets(
        [*spans_by_text.items(), *context_spans.items(), *sent.named_secrets.values(), *context.named_secrets.values()]
    )
    if kinds_by_secret:
        batch.find_spans([_make_occurrence_detector(kinds_by_secret)], spans_by_text)
    for pattern in map(re.compile, patterns):
        for text in sent.texts:
            if spans := [Span(*match.span(), "custom") for match in pattern.finditer(text) if match[0]]:
                spans_by_text[text] += spans
    has_unsent_credential = bool(context_spans or context.named_secrets)
    if not spans_by_text and not sent.named_secrets:
        return Masked(value, has_unsent_credential=has_unsent_credential)
    writer = _PlaceholderWriter(spans_by_text, sent, kinds_by_secret)
    masked_value = writer.mask_value(value, (id(sent.root), 0))
    placeholders = tuple(writer.credentials.values()), tuple(writer.personal_data.values())
    return Masked(masked_value, *placeholders, has_unsent_credential)


def _find_personal_data(sent: TextCollector, batch: TextBatch, presets: Sequence[str]) -> SpansByText:
    detectors = [PRESET_DETECTORS[preset] for preset in presets]
    spans_by_text = batch.find_spans(detectors)
    # A bare number is searched together with its key, which distinguishes `phone` from `order_id`.
    numbers_by_line = {f"{key}: {number}": number for key, number in sent.numbers}
    for number in numbers_by_line.values():
        spans_by_text.pop(number, None)
    for line, spans in TextBatch(numbers_by_line).find_spans(detectors).items():
        offset = len(line) - len(number := numbers_by_line[line])
        spans_by_text[number] += [
            span._replace(start=span.start - offset, end=span.end - offset) for span in spans if span.start >= offset
        ]
    return spans_by_text


def _collect_secrets(detections: list[tuple[str, list[Span]]]) -> dict[str, str]:
    """Map each decoding of each high-confidence secret to the most specific kind that was detected for it."""
    kinds: dict[str, str] = {}
    for text, spans in detections:
        for start, end, kind, is_high_confidence in spans:
            if is_high_confidence and end - start <= _MAX_PROPAGATED_LENGTH:
                for secret in list_decodings(text[start:end]):
                    if len(secret) >= _MIN_PROPAGATED_LENGTH and kinds.setdefault(secret, kind) != kind:
                        kinds[secret] = min(kind, kinds[secret], key=_get_specificity_rank)
    return kinds


def _get_specificity_rank(kind: str) -> tuple[int, str]:
    return _KIND_RANKS.get(kind, 0), kind


def _make_occurrence_detector(kinds_by_secret: Mapping[str, str]) -> Detector:
    """Return a detector of known secrets. Many are indexed by their longest word, which bounds the cost."""

    def find_by_substring(text: str) -> Iterator[Span]:
        for secret, kind in kinds_by_secret.items():
            start = text.find(secret)
            while start >= 0:
                end = start + len(secret)
                # A short secret may be part of a longer word or number by chance.
                if len(secret) >= 12 or not words.search(text[start - 1 : start] + text[end : end + 1]):
                    yield Span(start, end, kind)
                start = text.find(secret, end)

    def find_by_longest_word(text: str) -> Iterator[Span]:
        for word in words.finditer(text):
            for offset, length in extents_by_word.get(word[0], ()):
                start = word.start() - offset
                if start >= 0 and (secret := text[start : start + length]) in kinds_by_secret:
                    yield Span(start, start + len(secret), kinds_by_secret[secret])

    words = get_regex(_ALPHANUMERIC_RUN)
    if len(kinds_by_secret) <= _MAX_SUBSTRING_SEARCH_COUNT:
        return find_by_substring
    extents_by_word: defaultdict[str, set[tuple[int, int]]] = defaultdict(set)
    for secret in kinds_by_secret:
        longest_word = secret if secret.isalnum() else max(words.findall(secret), key=len, default="")
        extents_by_word[longest_word].add((secret.find(longest_word), len(secret)))
    return find_by_longest_word


class _PlaceholderWriter:
    """Replaces spans with placeholders, numbered in serialization order. Equal secrets share a placeholder."""

    def __init__(self, spans_by_text: SpansByText, sent: TextCollector, kinds_by_secret: dict[str, str]) -> None:
        self._spans_by_text, self._kinds_by_secret = spans_by_text, kinds_by_secret
        self._named_secrets = sent.named_secrets
        self.credentials: dict[str, str] = {}
        self.personal_data: dict[tuple[str, str], str] = {}
        self._counts_by_kind: Counter[str] = Counter()
        self._masked_texts: dict[str, str] = {}

    def mask_value(self, value: Any, address: ValueAddress) -> Any:
        if isinstance(value, dict):
            fields = type(value)()
            for key in get_ordered_keys(value):
                # The keys of OrderedFields are field names, not recorded text.
                masked_key = key if isinstance(value, OrderedFields) else self._mask_text(key)
                while masked_key in fields:  # two encodings of one secret
                    masked_key += "_"
                fields[masked_key] = self.mask_value(value[key], (id(value), key))
            return fields
        if isinstance(value, list):
            return [self.mask_value(item, (id(value), index)) for index, item in enumerate(value)]
        if not isinstance(value, str) and type(value) is not int:
            return value
        text = str(value)
        if address in self._named_secrets:
            return self._replace_spans(text, [*self._named_secrets[address][1], *self._spans_by_text.get(text, ())])
        return self._mask_text(text) if text in self._spans_by_text else value

    def _mask_text(self, text: str) -> str:
        if text in self._spans_by_text and text not in self._masked_texts:
            self._masked_texts[text] = self._replace_spans(text, self._spans_by_text[text])
        return self._masked_texts.get(text, text)

    def _replace_spans(self, text: str, spans: list[Span]) -> str:
        """Overlapping `spans` become one placeholder: that of the first, then longest, then most specific span."""
        best_by_start: dict[int, tuple[int, str]] = {}
        for start, end, kind, _ in spans:
            best = best_by_start.setdefault(start, (end, kind))
            if best != (end, kind) and (-end, _get_specificity_rank(kind)) < (-best[0], _get_specificity_rank(best[1])):
                best_by_start[start] = end, kind
        segments, offset = list[str](), 0
        for start in sorted(best_by_start):
            end, kind = best_by_start[start]
            if start >= offset:
                segments += text[offset:start], self._get_placeholder(text[start:end], kind)
            offset = max(offset, end)
        return "".join([*segments, text[offset:]])

    def _get_placeholder(self, text: str, kind: str) -> str:
        secret = list_decodings(text)[-1]
        if kind not in PRESET_DETECTORS:
            if secret not in self.credentials:
                kind = self._kinds_by_secret.get(secret, kind)
                self.credentials[secret] = f"[masked {kind} #{len(self.credentials) + 1}]"
            return self.credentials[secret]
        key = kind, normalize_personal_data(kind, secret)
        if key not in self.personal_data:
            self._counts_by_kind[kind] += 1
            suffix = f" ending {key[1][-4:]}" if kind == "card" else ""
            self.personal_data[key] = f"[masked {kind} #{self._counts_by_kind[kind]}{suffix}]"
        return self.personal_data[key]
