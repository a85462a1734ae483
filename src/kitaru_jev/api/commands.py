"""The `show` and `label` commands that a report suggests for its own sessions."""

import json
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from kitaru_jev.api.results import RowSource
from kitaru_jev.api.selection import to_list


def format_show_command(source: RowSource, options: Mapping[str, Any]) -> str | None:
    """Return the command for the rows of `source`, with `options`. None if the rows or params are only in memory."""
    if not all(file.path.exists() for file in source.files) or isinstance(source.filters.get("params"), Mapping):
        return None
    keywords = {**asdict(source.selection), **source.filters, **options}
    arguments = ["kitaru-jev", "show", *(file.path for file in source.files), *keywords.pop("ids")]
    sessions = keywords.pop("sessions", None)
    sessions = sessions if isinstance(sessions, list | tuple) else [sessions]
    if not (sessions and all(isinstance(item, str | os.PathLike) for item in sessions)):
        sessions, keywords = [], keywords | {"importer": None, "importer_params": None}
    arguments += _list_options(keywords)
    return shlex.join(map(str, [*arguments, "--sessions", *sessions] if sessions else arguments))


def list_label_arguments(source: RowSource, label_paths: Sequence[object]) -> list[str]:
    """Return the arguments with which `label` draws from the sessions of `source`. A placeholder is in upper case."""
    params, keywords = source.filters.get("params"), asdict(source.selection)
    arguments = [params if isinstance(params, str | os.PathLike) else "PARAMS"]
    # `label` takes ids as chosen sessions, and draws none of them.
    arguments += ["SELECTION"] if keywords.pop("ids") else ["--sessions", "SESSIONS"] if source.files else []
    arguments += _list_options(keywords | {"labels": label_paths[:1] or "LABELS"})
    return list(map(str, arguments))


def _list_options(keywords: Mapping[str, Any]) -> list[Any]:
    arguments: list[Any] = []
    for name, value in keywords.items():
        option = f"--{name.replace('_', '-')}"
        if value is True:
            arguments.append(option)
        elif name == "server" and value and "@" in value:
            arguments += option, "URL"  # it holds a login
        elif isinstance(value, Mapping):
            arguments += option, json.dumps(dict(value), default=str)
        elif value and name not in ("html", "transcripts"):
            arguments += (part for item in to_list(value) for part in (option, item))
    return arguments
