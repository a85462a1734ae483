"""The API's published limits, and an estimate of what a request counts against them."""

import string
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from pydantic_core import to_json

USD_PER_TOKEN = 0.042 / 1_000_000
REQUESTS_PER_SECOND, TOKENS_PER_SECOND = 80, 100_000
MAX_TOKENS, MAX_LONG_TOKENS = 32_000, 262_000
MAX_LEVELS = 64

# jev's tokenizer is not published. The weights are a least-squares fit to SmolLM2's on recorded sessions, text,
# UUIDs, hashes and base64. The two overheads are what recorded replies from jev billed beyond that.
_REQUEST_TOKENS, _QUESTION_TOKENS = 260, 12
_WEIGHTS = {b"a": 0.09, b"A": 0.65, b"0": 1.02, b".": 0.46, b" ": 0.59, b"u": 0.4}
_WORD_STARTS, _WORD_WEIGHT = (b"0a", b"0A", b"aA", b".a", b".A"), 0.94
_BYTE_CLASSES = {"a": string.ascii_lowercase, "A": string.ascii_uppercase, "0": string.digits, " ": " "}
_CLASS_BY_BYTE = bytes(
    ord(next((symbol for symbol, members in _BYTE_CLASSES.items() if chr(byte) in members), "." if byte < 128 else "u"))
    for byte in range(256)
)


def estimate_tokens(text: bytes) -> int:
    """Weigh each byte by its character class, so that ids and hashes cost more than natural language."""
    classes = text.translate(_CLASS_BY_BYTE)
    byte_tokens = sum(weight * classes.count(symbol) for symbol, weight in _WEIGHTS.items())
    return round(byte_tokens + _WORD_WEIGHT * sum(map(classes.count, _WORD_STARTS)))


@dataclass(frozen=True)
class RequestSize:
    """`tokens` is what is billed. `longest_tokens` is the state with its longest question."""

    tokens: int
    longest_tokens: int
    levels: int

    @classmethod
    def from_request(cls, state: Any, questions: Mapping[str, Any]) -> Self:
        state_tokens = _REQUEST_TOKENS + estimate_tokens(to_json(state))
        question_tokens = [_QUESTION_TOKENS + estimate_tokens(to_json(question)) for question in questions.values()]
        levels = _count_levels({"state": state, "questions": questions})
        return cls(state_tokens + sum(question_tokens), state_tokens + max(question_tokens, default=0), levels)

    def count_excess_tokens(self, long_context: bool, max_tokens: int = MAX_TOKENS) -> int:
        """`max_tokens` bounds `longest_tokens`, and twice that bounds `tokens`."""
        if long_context:
            return max(self.tokens - MAX_LONG_TOKENS, 0)
        return max(self.longest_tokens - max_tokens, self.tokens - 2 * max(max_tokens, MAX_TOKENS), 0)

    def has_too_many_tokens(self, long_context: bool, max_tokens: int = MAX_TOKENS) -> bool:
        return self.count_excess_tokens(long_context, max_tokens) > 0

    @property
    def is_too_deep(self) -> bool:
        return self.levels > MAX_LEVELS


def _count_levels(body: dict[str, Any]) -> int:
    levels, containers = 0, list[Any]([body])
    while containers:
        levels += 1
        children = (item for node in containers for item in (node.values() if isinstance(node, dict) else node))
        containers = [item for item in children if isinstance(item, dict | list)]
    return levels
