"""Load a JSON or YAML params file. Only YAML requires the `cli` extra."""

import json
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from kitaru_jev.errors import InputError
lazy from kitaru_jev.params.yaml_loader import parse_yaml

MAX_PARAMS_BYTES = 1_000_000


def is_yaml(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


def read_params_file[T](path: Path, validate: Callable[[Any], T]) -> T:
    """Parse the file at `path` and return `validate(data)`. Every InputError names `path`."""
    if path.stat().st_size > MAX_PARAMS_BYTES:
        raise InputError(f"{path} exceeds the 1 MB limit for params. Check that it is the params file.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 (invalid byte at offset {error.start}). Save it as UTF-8.") from None
    try:
        return validate(_parse_yaml(text) if is_yaml(path) else _parse_json(text))
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply. Check that it is the params file.") from None


def _parse_json(text: str) -> Any:
    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(fields := dict(pairs)) < len(pairs):
            with suppress(ModuleNotFoundError):
                _parse_yaml(text.replace("\t", " "))  # JSON is YAML, whose parser reports the key's line and column
            [(duplicate_key, _)] = Counter(key for key, _ in pairs).most_common(1)
            raise InputError(f"duplicate key {duplicate_key!r}. Rename or remove one.")
        return fields

    try:
        return json.loads(text, object_pairs_hook=build_object)
    except json.JSONDecodeError as error:
        hint = " Params are one JSON object. Is this a sessions file?" if error.msg == "Extra data" else ""
        raise InputError(f"line {error.lineno}, column {error.colno}: not valid JSON: {error.msg}.{hint}") from None


def _parse_yaml(text: str) -> Any:
    try:
        return parse_yaml(text)
    except ModuleNotFoundError as error:
        error.add_note("YAML params require PyYAML. Install the `cli` extra, or use a JSON file.")
        raise
