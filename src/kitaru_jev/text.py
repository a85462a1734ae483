"""String, number and JSON utilities shared by all layers."""

import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    """Escape control characters and lone surrogates, which terminals interpret or PostgreSQL rejects."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def to_single_line(text: str) -> str:
    return escape_control_characters(" ".join(text.split()))


def truncate_middle(text: str, max_length: int) -> str:
    """Collapse whitespace, and replace the middle of `text` with an ellipsis if it exceeds `max_length`."""
    text = " ".join(text.split())
    return text if len(text) <= max_length else f"{text[: max_length * 2 // 3]}…{text[-(max_length // 3 - 1) :]}"


@lru_cache(maxsize=1024)
def to_decimal(number: float) -> Decimal:
    """Convert `number` through its repr, so that 1 - 0.8 is exactly 0.2."""
    return Decimal(str(number))


def format_decimal(number: float | Decimal) -> str:
    """Format `number` with at least two decimal places and no rounding."""
    integer_part, _, fraction = f"{Decimal(str(number)):f}".partition(".")
    return f"{integer_part}.{fraction.rstrip('0'):0<2}"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def parse_host(url: str) -> str | None:
    """Return the hostname of `url`, or None if it is not a valid HTTP(S) URL."""
    try:
        parts = urlsplit(url)
        return parts.hostname if parts.scheme in ("http", "https") and parts.port != 0 and url.isprintable() else None
    except ValueError:
        return None


def parse_uuid(text: str) -> uuid.UUID | None:
    with suppress(ValueError):
        return uuid.UUID(text)
    return None


class OrderedFields(dict[str, Any]):
    """A dict built by this package, serialized in insertion order. Other dicts are sorted, as Kitaru reorders keys."""


def get_ordered_keys(fields: dict[str, Any]) -> Iterable[str]:
    return fields if isinstance(fields, OrderedFields) else sort_jsonb_keys(fields)


def sort_jsonb_keys(keys: Iterable[str]) -> list[str]:
    """Sort `keys` as PostgreSQL's JSONB does, the only order that both file runs and server runs can reproduce."""
    return sorted(keys, key=lambda key: (len(key.encode(errors="replace")), key))


def normalize_jsonb_number(number: float) -> float:
    """Return `number` as it is after a JSONB round trip: without an exponent or a negative zero."""
    return int(number) if abs(number) >= 1e16 else number + 0


def is_blank(value: object) -> bool:
    """Return whether `value` is None, whitespace or an empty list or dict. 0 and False are not blank."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value == [] or value == {}


def is_empty_content(value: object) -> bool:
    """Return whether `value` is blank or a dict of blank values. An empty list in a dict is content: "no items"."""
    if isinstance(value, dict):
        return all(item != [] and is_empty_content(item) for item in value.values())
    return is_blank(value)


def iter_strings(value: object) -> Iterator[str]:
    """Yield every string in the JSON data `value`, excluding keys."""
    stack = [value]
    while stack:
        item = stack.pop()
        if isinstance(item, str):
            yield item
        elif isinstance(item, dict | list):
            stack += item.values() if isinstance(item, dict) else item
