"""Deduplicate the message history that successive model calls repeat."""

import json
from typing import Any

from kitaru_jev.text import sort_jsonb_keys

_MIN_REPLACED_LENGTH = 120
_MAX_DEPTH = 4


def compact_history(calls: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Losslessly replace input that repeats an earlier call with a `[same as PATH]` marker.

    Paths number calls and list items from 1, by their position before compaction.
    """
    compactor = _HistoryCompactor()
    compacted = []
    for number, call in enumerate(calls, 1):
        compacted.append({**call, "input": compactor.compact_value(call["input"], f"call {number} input", 0)})
        compactor.finish_call(call["output"], f"call {number} output")
    return compacted


def _serialize_item(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=str)


class _HistoryCompactor:
    def __init__(self) -> None:
        # Maps a serialized item to its latest occurrence: the list's path, its serialized items, and the index.
        self._items: dict[str, tuple[str, list[str], int]] = {}
        self._pending_items: dict[str, tuple[str, list[str], int]] = {}
        self._text_paths: dict[str, str] = {}
        self._last_prompt = ("", "")

    def finish_call(self, output: Any, path: str) -> None:
        """Make the items of this call's input and `output` available to later calls."""
        if isinstance(output, list):
            self._index_list([_serialize_item(item) for item in output], path)
        self._items.update(self._pending_items)
        self._pending_items = {}

    def _index_list(self, keys: list[str], path: str) -> None:
        for index in reversed(range(len(keys))):
            self._pending_items[keys[index]] = (path, keys, index)

    def compact_value(self, value: Any, path: str, depth: int) -> Any:
        if isinstance(value, str):
            return self._compact_text(value, path, is_prompt=depth == 0)
        if depth < _MAX_DEPTH and isinstance(value, dict):
            return {key: self.compact_value(value[key], f"{path}.{key}", depth + 1) for key in sort_jsonb_keys(value)}
        if depth < _MAX_DEPTH and isinstance(value, list):
            return self._compact_list(value, path, depth)
        return value

    def _compact_text(self, text: str, path: str, is_prompt: bool) -> str:
        if len(text) < _MIN_REPLACED_LENGTH:
            return text
        if (earlier_path := self._text_paths.setdefault(text, path)) != path:
            return f"[same as {earlier_path}]"
        if is_prompt:  # a single-string prompt grows by appending
            (prefix, earlier_path), self._last_prompt = self._last_prompt, (text, path)
            if prefix and text.startswith("\n", len(prefix)) and text.startswith(prefix):
                return f"[same as {earlier_path}]{text[len(prefix) :]}"
        return text

    def _compact_list(self, items: list[Any], path: str, depth: int) -> list[Any]:
        keys = [_serialize_item(item) for item in items]
        self._index_list(keys, path)
        compacted, index = [], 0
        while index < len(items):
            earlier_path, earlier_keys, start = self._items.get(keys[index], ("", [], 0))
            run_length, max_length = 0, min(len(keys) - index, len(earlier_keys) - start)
            while run_length < max_length and keys[index + run_length] == earlier_keys[start + run_length]:
                run_length += 1
            if run_length and (index == 0 or sum(map(len, keys[index : index + run_length])) >= _MIN_REPLACED_LENGTH):
                compacted.append(f"[same as {earlier_path}, items {start + 1} to {start + run_length}]")
                index += run_length
            else:
                compacted.append(self.compact_value(items[index], f"{path}.{index + 1}", depth + 1))
                index += 1
        return compacted
