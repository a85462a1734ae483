"""The session digest, which identifies recorded content independently of ids, routes, params and releases.

Results and labels files store digests, so the serialization is frozen: `tests/storage/sessions/test_digest.py` pins it.
"""

import hashlib
import json
import math
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

lazy from kitaru.api_models.v1.session_node import SessionWithNodesResponse
lazy from kitaru.task.evaluator import SessionView

lazy from kitaru_jev.masking import mask
lazy from kitaru_jev.state import to_jsonable
lazy from kitaru_jev.transcript import Recording

# The format version. It also prevents a spreadsheet from parsing a digest as a number.
_PREFIX = "c1-"
_FULL_LENGTH, _SHORT_LENGTH = len(_PREFIX) + 16, len(_PREFIX) + 4
_SESSION_FIELDS = "status", "inputs", "outputs", "error"
_NODE_FIELDS = "node_type", "name", "tool_name", "status", "inputs", "outputs", "attributes", "error"
# Every serialized number that `_normalize_float` or `_CONSTANTS` changes contains one of these.
_NON_CANONICAL_MARKERS = ".0,", ".0]", ".0}", "e+", "NaN"
_CONSTANTS = {"NaN": None, "Infinity": math.inf, "-Infinity": -math.inf}
_encode_json = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


def compute_session_digest(view: SessionView | SessionWithNodesResponse) -> str:
    """Return the digest of `view` or, if `view` is an unedited masked export, the short digest of its original."""
    digest, original = hash_content(view), getattr(view, "original", None)
    return original.digest if original and original.masked_digest == digest else digest


def compute_public_digest(view: SessionView, redact: bool | Sequence[str]) -> str:
    """Return the digest to store in a file: shortened if `redact` masks anything in `view`. This costs a `mask`."""
    digest = compute_session_digest(view)
    try:
        masked = mask(to_jsonable(Recording.from_view(view).list_payloads(), skip_unknown=True), redact or True)
    except RecursionError:
        return shorten_digest(digest)
    return shorten_digest(digest) if masked.credentials or masked.personal_data else digest


def shorten_digest(digest: str) -> str:
    """Keep 16 bits. Beside the masked text, a full digest would allow a brute-force search for a masked value."""
    return digest[:_SHORT_LENGTH]


def is_same_content(first: str | None, second: str | None) -> bool:
    """Compare two digests, either of which may be short. Records of earlier releases have None, which matches any."""
    if first is None or second is None:
        return True
    return first in (second, shorten_digest(second)) or second == shorten_digest(first)


def hash_content(view: SessionView | SessionWithNodesResponse) -> str:
    """Hash the recording. Of the start times, only their order counts; the order of `view.nodes` does not."""
    nodes = sorted(
        (node.started_at.timestamp() if node.started_at else math.inf, _hash_fields(node, _NODE_FIELDS))
        for node in view.nodes
    )
    hashes = [_hash_fields(view.session, _SESSION_FIELDS), *(node_hash for _, node_hash in nodes)]
    return (_PREFIX + hashlib.sha256(b"".join(hashes)).hexdigest())[:_FULL_LENGTH]


def _hash_fields(record: object, names: Sequence[str]) -> bytes:
    values = [getattr(record, name) for name in names]
    try:
        text = _serialize_values(values)
    except TypeError, ValueError, RecursionError:  # a caller's Python objects, or nesting too deep to be judged
        text = _serialize_values([to_jsonable(value, skip_unknown=True) for value in values])
    return hashlib.sha256(text.encode()).digest()


def _serialize_values(values: list[Any]) -> str:
    text = _encode_json(values)
    if any(marker in text for marker in _NON_CANONICAL_MARKERS):
        return _encode_json(json.loads(text, parse_float=_normalize_float, parse_constant=_CONSTANTS.get))
    return text


def _normalize_float(text: str) -> float:
    """JSONB rewrites 1e+23 and -0.0, and jq or JavaScript rewrites 1.0, so a whole number becomes an integer."""
    number = float(text)
    return int(Decimal(text)) if number.is_integer() else number
