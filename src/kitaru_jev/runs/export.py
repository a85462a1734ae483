"""Serialize a session as a masked line of a sessions file."""

import json
from collections.abc import Sequence

from kitaru.task.evaluator import SessionView

from kitaru_jev.errors import InputError
from kitaru_jev.masking import Masked, mask
from kitaru_jev.state import to_jsonable
from kitaru_jev.storage.sessions.digest import compute_session_digest, hash_content, shorten_digest


def build_export_line(view: SessionView, redact: bool | Sequence[str]) -> Masked:
    """Mask every field that can hold recorded text. Equal strings get equal masks, so parent references stay valid."""
    records = [dict(view.session), *map(dict, view.nodes)]
    fields = [(record, key) for record in records for key, value in record.items() if _is_recorded(key, value)]
    agent = view.model_dump(include={"agent_name", "agent_version", "newer_version"}, exclude_none=True)
    try:
        masked = mask([{"": to_jsonable(record[key], "The session")} for record, key in fields], redact)
        for (record, key), wrapper in zip(fields, masked.value, strict=True):
            record[key] = wrapper[""]
        session, *nodes = map(to_jsonable, records)
        line = {"session": session, "nodes": nodes, **agent}
        if masked.credentials or masked.personal_data or getattr(view, "original", None):
            masked_nodes = [
                node.model_copy(update=record) for node, record in zip(view.nodes, records[1:], strict=True)
            ]
            masked_view = view.model_copy(
                update={"session": view.session.model_copy(update=records[0]), "nodes": masked_nodes}
            )
            digest, masked_digest = compute_session_digest(view), hash_content(masked_view)
            if digest != masked_digest:
                line["original"] = {"digest": shorten_digest(digest), "masked_digest": masked_digest}
        return masked._replace(value=json.dumps(line) + "\n")
    except RecursionError:
        raise InputError("The session is nested too deeply to be saved.") from None


def _is_recorded(key: str, value: object) -> bool:
    """Kitaru's ids, timestamps, counts and enums have other types, and would fail validation if they were masked."""
    return key in ("inputs", "outputs") or type(value) in (str, dict, list)
