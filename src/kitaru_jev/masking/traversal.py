"""Traverse JSON data to collect its strings, and the secrets that a key, label, option or column header identifies."""

from bisect import bisect_right
from functools import lru_cache
from itertools import accumulate
from typing import Any

from kitaru_jev.masking.credentials.formats import find_by_context
from kitaru_jev.masking.credentials.names import CredentialName, parse_credential_name
from kitaru_jev.masking.credentials.values import AssignmentContext, find_in_value
from kitaru_jev.masking.spans import Span, get_regex, parse_word_set

# The `id` of a value's container, and the value's key or index in it.
type ValueAddress = tuple[int, str | int]
type _NamesByKey = dict[Any, CredentialName]
type _NamesByIndex = dict[int, CredentialName]

_CONTAINER_TYPES = dict, list
_LONG_NUMBER = r"[+(]?\d[\d ().-]{6,22}"
# The keys of label-value pairs: {"name": "API_KEY", "value": ...}, or {"selector": "#password", "text": ...}
_VALUE_KEYS = parse_word_set("value Value text val keys input content answer ParameterValue old new")
_LABEL_KEYS = parse_word_set("""
    name Name key Key field label id selector element locator placeholder target type ParameterKey
    question path
""")
# A direct child of `secrets` or `credentials` may be a secret, whatever its key.
_INHERITED_NAME = CredentialName("credential", is_strong=False)


class TextCollector:
    """Traverses `value` on construction.

    `texts` has every string, key and integer. `numbers` has a (key, value) pair for each value that is a long number.
    `named_secrets` has the text and spans of each value that a credential name identifies.
    """

    def __init__(self, value: Any, is_sent: bool) -> None:
        self.root, self._is_sent = [value], is_sent
        self.texts: set[str] = set()
        self.numbers: set[tuple[str, str]] = set()
        self.named_secrets: dict[ValueAddress, tuple[str, list[Span]]] = {}
        self._previous_items: dict[tuple[str, str | int], Any] = {}
        self._stack: list[tuple[Any, str, CredentialName | None, _NamesByIndex]] = [(self.root, "", None, {})]
        while self._stack:
            container, parent_key, parent_name, columns = self._stack.pop()
            if isinstance(container, dict):
                self.texts.update(container)
                names = _get_field_names(container, parent_name)
                columns = _get_column_names(container) if "columns" in container or "headers" in container else {}
                self._visit_items(container, parent_key, names, columns)
                continue
            item_names = _get_item_names(container, parent_name)
            if isinstance(container[0], list):
                columns = columns or _get_column_names(container)
                self._visit_items(container, parent_key, item_names, columns)
            else:
                self._visit_items(container, parent_key, item_names | columns, {})
                self._visit_command(container)

    def _visit_items(self, container: Any, parent_key: str, names: _NamesByKey, columns: _NamesByIndex) -> None:
        for key, item in container.items() if isinstance(container, dict) else enumerate(container):
            if not item and item != 0:
                continue
            if isinstance(item, str) or type(item) is int:
                self.texts.add(text := str(item))
                if self._is_sent and 7 <= len(text) <= 24 and get_regex(_LONG_NUMBER).fullmatch(text):
                    self.numbers.add((key if isinstance(key, str) else parent_key, text))
                if key in names and (spans := find_in_value(names[key], text, AssignmentContext.DATA)):
                    self.named_secrets[id(container), key] = text, spans
            elif isinstance(item, _CONTAINER_TYPES) and (
                self._is_sent or names or columns or not self._is_duplicate(parent_key, key, item)
            ):
                self._stack.append((item, key if isinstance(key, str) else parent_key, names.get(key), columns))

    def _is_duplicate(self, parent_key: str, key: str | int, item: Any) -> bool:
        """Compare `item` with the last one at these keys: a step repeats the previous one's messages and settings."""
        previous, self._previous_items[parent_key, key] = self._previous_items.get((parent_key, key)), item
        try:
            return bool(previous == item)
        except RecursionError:
            return False

    def _visit_command(self, items: list[Any]) -> None:
        """If `items` is an argument list, search it as the equivalent command line."""
        if not isinstance(items[0], str) or not all(isinstance(item, str) for item in items):
            return
        if not any(item.startswith("-") for item in items):
            return
        offsets = [0, *accumulate(len(item) + 1 for item in items)]
        for span in find_by_context(" ".join(items)):
            index = bisect_right(offsets, span.start) - 1
            start, end = span.start - offsets[index], min(span.end - offsets[index], len(items[index]))
            self.named_secrets[id(items), index] = items[index], [span._replace(start=start, end=end)]


def _get_field_names(fields: dict[str, Any], parent_name: CredentialName | None) -> dict[str, CredentialName]:
    """Map keys of `fields` to a credential name, taken from the key itself, a label field or `parent_name`."""
    names, value_keys, label_keys = _classify_keys(tuple(fields))
    if parent_name:
        names = {key: _INHERITED_NAME for key in fields if parse_credential_name(f"secret_{key}")} | names
    label = None if label_keys else parent_name
    for key in label_keys:
        if isinstance(text := fields[key], str) and len(text) <= 100 and (label := _parse_label(text)):
            break
    return names | dict.fromkeys(value_keys, label) if label else names


@lru_cache(maxsize=4096)
def _classify_keys(keys: tuple[str, ...]) -> tuple[dict[str, CredentialName], list[str], list[str]]:
    """Return the `keys` that are credential names, the value keys, and the label keys if there are value keys."""
    value_keys = [key for key in keys if key in _VALUE_KEYS]
    names = {key: name for key in keys if (name := parse_credential_name(key))}
    return names, value_keys, [key for key in _LABEL_KEYS if key in keys] if value_keys else []


@lru_cache(maxsize=4096)
def _parse_label(label: str) -> CredentialName | None:
    """Parse a `label` such as `API_KEY`, `input[type=password]` or `Password field`."""
    return parse_credential_name(get_regex(r"(?i)(?:[ _-]?(?:field|input|text|box))+\W*$").sub("", label))


def _get_item_names(items: list[Any], parent_name: CredentialName | None) -> _NamesByIndex:
    """Map indexes of `items` to a credential name, taken from a preceding option or header name, or `parent_name`."""
    names = dict.fromkeys(range(len(items)), parent_name) if parent_name else {}
    for index, item in enumerate(items[:-1]) if isinstance(items[0], str) else ():
        if not isinstance(item, str):
            continue
        is_option = item.startswith("-")
        if (is_option or (len(items) == 2 and len(item) < 64)) and (name := parse_credential_name(item)):
            # The second item of a pair may be another name, as in ["password", "email"].
            names[index + 1] = name if is_option else name._replace(is_strong=False)
    return names


def _get_column_names(table: dict[str, Any] | list[Any]) -> _NamesByIndex:
    """Map column indexes to credential names. The header is the first row, or the `columns` or `headers` field."""
    headers = table[0] if isinstance(table, list) else table.get("columns") or table.get("headers")
    if not isinstance(headers, list) or not all(isinstance(header, str) for header in headers):
        return {}
    if isinstance(table, list) and len(headers) == 2 and parse_credential_name(headers[0]):
        return {}  # a list of name-value pairs
    return {index: name for index, header in enumerate(headers) if (name := parse_credential_name(header))}
