"""Recorded values: their position in the session, the JSON inside their strings, and the text that parsing loses."""

import ast
import json
import re
import warnings
from collections.abc import Container, Iterator
from contextlib import suppress
from itertools import accumulate
from typing import Any, NamedTuple
from uuid import UUID

from kitaru.json_pointer import resolve_json_pointer

from kitaru_jev.text import is_blank, sort_jsonb_keys

_JSON_PREFIX = re.compile(r'\s*(?:\{\s*["}]|\[)')
_REPR_PREFIX = re.compile(r"\[*\{'|\[[('\[]")
# `ast.literal_eval` uses about 100 times the memory of its input.
_MAX_REPR_LENGTH = 1_000_000

_ASCII_LETTER = re.compile("[A-Za-z]")


class Source(NamedTuple):
    """A JSON pointer into the node `node_id`, or into the session if that is None. `source / key` extends it."""

    node_id: UUID | None
    pointer: str
    is_final: bool = False

    def __truediv__(self, key: str | int) -> Source:
        if self.is_final:
            return self
        token = key if isinstance(key, int) else key.replace("~", "~0").replace("/", "~1")
        return Source(self.node_id, f"{self.pointer}/{token}")

    def to_final(self) -> Source:
        """Return a source that `/` does not extend: no pointer reaches into a decoded or restructured value."""
        return Source(self.node_id, self.pointer, True)

    def is_within(self, ancestors: Container[tuple[UUID | None, str]]) -> bool:
        """Return whether `ancestors` contains the (node id, pointer) pair of this source or of any parent."""
        return any((self.node_id, path) in ancestors for path in accumulate(self.pointer.split("/"), "{}/{}".format))

    def __str__(self) -> str:
        return self.pointer if self.node_id is None else f"{self.pointer} of node {self.node_id}"


SESSION_INPUTS, SESSION_OUTPUTS = Source(None, "/inputs"), Source(None, "/outputs")


class Located(NamedTuple):
    """A recorded value with its source. `located / key` returns a field, whose value is None if it is absent."""

    value: Any
    source: Source

    def __truediv__(self, key: str) -> Located:
        return Located(self.value.get(key) if isinstance(self.value, dict) else None, self.source / key)

    def resolve_selector(self, selector: str | None) -> Located:
        """Follow `selector`, the JSON pointer that Kitaru's recorders store to identify a payload's text."""
        source = self.source._replace(pointer=self.source.pointer + (selector or ""))
        return Located(resolve_json_pointer(self.value, selector or "")[1], source)

    def select_text(self, selector: str | None) -> Located | None:
        """Return the string at `selector`, provided that every other field is blank."""
        if not selector or not isinstance(self.value, dict):
            return None
        text = self.resolve_selector(selector)
        is_only_field = all(is_blank(value) for key, value in self.value.items() if f"/{key}" != selector)
        return text if isinstance(text.value, str) and is_only_field else None


def iter_objects(value: Any, source: Source) -> Iterator[tuple[dict[str, Any], Source]]:
    """Yield each object in `value` with its source, or nothing if `value` is not a list."""
    for index, item in enumerate(value) if isinstance(value, list) else ():
        if isinstance(item, dict):
            yield item, source / index


def decode_json(value: Any) -> Any:
    """Decode `value` if it is an object or list serialized as JSON or as a Python repr, else return it unchanged."""
    if not isinstance(value, str):
        return value
    try:
        if _REPR_PREFIX.match(value) and "'" in value[:8] and len(value) < _MAX_REPR_LENGTH:
            with warnings.catch_warnings(action="ignore"):
                return json.loads(json.dumps(ast.literal_eval(value), default=repr))
        return _DECODER.decode(value) if _JSON_PREFIX.match(value) else value
    except ValueError, SyntaxError, TypeError, MemoryError, RecursionError:
        return value


def decode_payload(payload: Located) -> Located:
    value = decode_json(payload.value)
    return payload if value is payload.value else Located(value, payload.source.to_final())


def decode_attribute(payload: Located) -> Located:
    """Decode the `payload` of a span attribute, which may also be quoted as a JSON string literal."""
    if isinstance(payload.value, str) and payload.value.startswith('"'):
        with suppress(ValueError):
            payload = Located(json.loads(payload.value), payload.source.to_final())
    return decode_payload(payload)


def to_canonical_json(value: Any) -> str:
    """Serialize `value` so that equal data compares equal, whatever its key order or string encoding."""
    return _CANONICAL_ENCODER.encode(decode_json(value) or {})


def is_free_text(text: str) -> bool:
    """Return whether `text` is natural language rather than a tag, an id or a timestamp."""
    return not text.isascii() or (" " in text and bool(_ASCII_LETTER.search(text)))


def find_lost_text(payload: Located, *retained: Any) -> list[Source]:
    """Return the source of each free-text key or string in `payload` that occurs in no `retained` value."""
    if not (recorded_texts := set(_iter_free_text(payload.value, set(map(id, retained))))):
        return []
    retained_texts = set(_iter_free_text(retained))
    joined = "\n".join(sorted(retained_texts)) if (missing_texts := recorded_texts - retained_texts) else ""
    lost_texts = {text for text in missing_texts if text.strip() not in joined}
    return list(dict.fromkeys(_iter_sources(payload, lost_texts))) if lost_texts else []


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError("The object has a duplicate key, so decoding would drop a value.")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_reject_duplicate_keys)
_CANONICAL_ENCODER = json.JSONEncoder(sort_keys=True)


def _iter_free_text(value: Any, skipped_ids: Container[int] = ()) -> Iterator[str]:
    stack = [value]
    while stack:
        if id(item := stack.pop()) in skipped_ids:
            continue
        item = decode_json(item)
        if isinstance(item, str):
            if is_free_text(item):
                yield item
        elif isinstance(item, dict):
            stack += (*item, *item.values())
        elif isinstance(item, list | tuple):
            stack += item


def _iter_sources(payload: Located, texts: set[str]) -> Iterator[Source]:
    value, source = decode_payload(payload)
    if isinstance(value, dict):
        for key in sort_jsonb_keys(value):
            yield from [source / key] if key in texts else _iter_sources(Located(value[key], source / key), texts)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _iter_sources(Located(item, source / index), texts)
    elif isinstance(value, str) and value in texts:
        yield source
