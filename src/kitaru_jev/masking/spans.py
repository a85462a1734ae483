"""Find spans in batches of strings, as written and decoded: ANSI codes, backslash, URL and HTML escapes."""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache, cached_property, lru_cache
from html import unescape
from itertools import accumulate
from typing import NamedTuple
from urllib.parse import unquote

# Surrounds each string in a batch that is searched as one text, so no rule may read across it.
BOUNDARY = "\0"

type SpansByText = defaultdict[str, list[Span]]

_MAX_DECODING_PASSES = 4
_ANSI_SEQUENCE = r"\[[0-9;?]{0,32}[A-Za-z]"
_ESCAPE = (
    rf"(\x1b(?:{_ANSI_SEQUENCE}|\(B)|\\(?:(?:u001[bB]|x1[bB]|033|e){_ANSI_SEQUENCE}|u[0-9a-fA-F]{{4}}|[nrt\"'/\\])"
    r"|%[0-7][0-9A-Fa-f]|%[C-Fc-f][0-9A-Fa-f](?:%[89ABab][0-9A-Fa-f]){1,3}|&(?:quot|amp|lt|gt|apos|#39|#34|#x27);)"
)
_WHITESPACE_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}


class Span(NamedTuple):
    """Offsets of a value to mask. If `is_high_confidence`, every other occurrence of the value is masked too."""

    start: int
    end: int
    kind: str
    is_high_confidence: bool = False


type Detector = Callable[[str], Iterable[Span]]


@cache
def get_regex(pattern: str) -> re.Pattern[str]:
    """Compile `pattern` on first use, because a stock worker repeats all import-time work for every task."""
    return re.compile(pattern, re.ASCII)


def get_preceding_text(text: str, offset: int, max_length: int) -> str:
    """Return up to `max_length` characters before `offset`, stopping at a `BOUNDARY`."""
    return text[max(offset - max_length, 0) : offset].rpartition(BOUNDARY)[2]


def iter_matches(pattern: str, text: str, literal: str) -> Iterator[re.Match[str]]:
    """Search for `pattern` in each string of the batch `text` that contains `literal`."""
    end = 0
    while (offset := text.find(literal, end)) >= 0:
        start, end = text.rfind(BOUNDARY, 0, offset) + 1, text.find(BOUNDARY, offset) + 1 or len(text)
        yield from get_regex(pattern).finditer(text, start, end)


def parse_word_set(text: str) -> dict[str, None]:
    """Return the words of `text` as an ordered set."""
    return dict.fromkeys(text.split())


class TextBatch:
    """Strings that are searched as one text. Most are short, so this costs less than one search per string."""

    def __init__(self, texts: Collection[str]) -> None:
        texts = sorted(texts)  # the order of a set depends on the hash seed
        self._all = _JoinedTexts(texts)
        self._escaped = _JoinedTexts([text for text in texts if _has_escapes(text)])
        self._decodings = list(_iter_decodings(self._escaped.text))

    def find_spans(self, detectors: Iterable[Detector], spans_by_text: SpansByText | None = None) -> SpansByText:
        """Return the spans that `detectors` find in each string, appended to `spans_by_text` if it is passed."""
        spans_by_text = defaultdict(list) if spans_by_text is None else spans_by_text
        for detect in detectors if self._all.text else ():
            self._all.distribute_spans(detect(self._all.text), spans_by_text)
            for decoded in self._decodings:
                self._escaped.distribute_spans(decoded.map_to_source(list(detect(decoded.text))), spans_by_text)
        return spans_by_text


def list_decodings(text: str) -> list[str]:
    """Return `text`, followed by the result of each decoding pass."""
    return [text] if text.isalnum() else [text, *(decoded.text for decoded in _iter_decodings(text))]


class _JoinedTexts:
    def __init__(self, texts: list[str]) -> None:
        self._texts, self.text = texts, BOUNDARY.join(["", *texts, ""]) if texts else ""

    @cached_property
    def _offsets(self) -> list[int]:
        return list(accumulate((len(text) + 1 for text in self._texts), initial=1))

    def distribute_spans(self, spans: Iterable[Span], spans_by_text: SpansByText) -> None:
        for start, end, kind, is_high_confidence in spans:
            index = bisect_right(self._offsets, start) - 1
            offset = self._offsets[index]
            spans_by_text[self._texts[index]].append(Span(start - offset, end - offset, kind, is_high_confidence))


class _DecodedText:
    """`source` after one decoding pass. Its segments alternate between literal text (even) and escapes (odd)."""

    def __init__(self, source: _DecodedText | str) -> None:
        self._source = source
        self._encoded_segments = get_regex(_ESCAPE).split(source if isinstance(source, str) else source.text)
        self._decoded_segments = self._encoded_segments.copy()
        self._decoded_segments[1::2] = map(_decode_escape, self._encoded_segments[1::2])
        self.text: str = "".join(self._decoded_segments)

    def map_to_source(self, spans: list[Span]) -> list[Span]:
        """Map `spans` in `text` to offsets in the string before any decoding pass."""
        if not spans:
            return spans
        encoded_offsets = [0, *accumulate(map(len, self._encoded_segments))]
        decoded_offsets = [0, *accumulate(map(len, self._decoded_segments))]
        mapped = []
        for start, end, kind, is_high_confidence in spans:
            # An ANSI code at either end stays outside the span. Any other escape is included completely.
            first, last = bisect_right(decoded_offsets, start) - 1, bisect_left(decoded_offsets, end) - 1
            start = encoded_offsets[first] + (0 if first % 2 else start - decoded_offsets[first])
            end = encoded_offsets[last + 1] if last % 2 else encoded_offsets[last] + end - decoded_offsets[last]
            mapped.append(Span(start, end, kind, is_high_confidence))
        return mapped if isinstance(self._source, str) else self._source.map_to_source(mapped)


def _iter_decodings(text: str) -> Iterator[_DecodedText]:
    source: _DecodedText | str = text
    for _ in range(_MAX_DECODING_PASSES):
        if not _has_escapes(text):
            return
        yield (source := _DecodedText(source))
        text = source.text


def _has_escapes(text: str) -> bool:
    return ("\\" in text or "%" in text or "\x1b" in text or "&" in text) and bool(get_regex(_ESCAPE).search(text))


@lru_cache(maxsize=4096)
def _decode_escape(escape: str) -> str:
    if "[" in escape or escape[0] == "\x1b":
        return ""
    if escape[0] == "%":
        decoded = unquote(escape)
    elif escape[0] == "&":
        decoded = unescape(escape)
    else:
        decoded = chr(int(escape[2:], 16)) if escape[1] == "u" else _WHITESPACE_ESCAPES.get(escape[1], escape[1])
    return decoded.replace(BOUNDARY, " ")
