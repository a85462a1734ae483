"""A Bloom filter of the sessions whose labels chose a question's thresholds. A false positive only omits a label."""

import hashlib
import struct
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

# With 8 hash functions, 12 bits per key give 0.3% false positives. A multiple of 3 bytes needs no base64 padding.
_BITS_PER_KEY, _MIN_BYTES, _MAX_BYTES = 12, 24, 24_000


class LabelledSession(NamedTuple):
    """`digest` is None for rows of earlier releases. `group` is `session_id` if the session has no group."""

    session_id: str
    digest: str | None
    group: str


@dataclass(frozen=True)
class LabelFilter:
    """Params files store the keys' hashes, so the keys and the hash functions must never change."""

    bits: bytes

    @classmethod
    def from_sessions(cls, sessions: Iterable[LabelledSession]) -> Self:
        keys = set[str]()
        for session_id, digest, group in sessions:
            keys |= {f"session {session_id}", f"content {digest or ''} {session_id}"}
            if group != session_id:
                keys.add(f"group {group}")
        bits = bytearray(min(_MIN_BYTES + len(keys) * _BITS_PER_KEY // 24 * 3, _MAX_BYTES))
        for key in keys:
            for index, mask in _iter_bit_positions(key, len(bits)):
                bits[index] |= mask
        return cls(bytes(bits))

    @classmethod
    def from_text(cls, text: str) -> Self:
        return cls(urlsafe_b64decode(text))

    def to_text(self) -> str:
        return urlsafe_b64encode(self.bits).decode()

    def __contains__(self, session: LabelledSession) -> bool:
        """Match the same `group`, or the same `session_id` unless both digests are known and differ."""
        session_id, digest, group = session
        if group != session_id and self._has_key(f"group {group}"):
            return True
        return self._has_key(f"session {session_id}") and (
            digest is None or any(self._has_key(f"content {text} {session_id}") for text in (digest, ""))
        )

    def _has_key(self, key: str) -> bool:
        return all(self.bits[index] & mask for index, mask in _iter_bit_positions(key, len(self.bits)))


def _iter_bit_positions(key: str, byte_count: int) -> Iterator[tuple[int, int]]:
    """Yield a byte index and a bit mask for each of the 8 hash functions."""
    for value in struct.unpack(">8I", hashlib.sha256(key.encode(errors="replace")).digest()):
        yield value // 8 % byte_count, 1 << value % 8
