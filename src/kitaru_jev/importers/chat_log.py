"""Convert a chat log's record to a session, with the fields that a Kitaru server would assign."""

import hashlib
import json
import uuid
from datetime import UTC, datetime
from itertools import takewhile
from typing import Any

from kitaru_jev.errors import InputError
from kitaru_jev.text import parse_uuid
from kitaru_jev.transcript import CallPart, TextPart, parse_chat_message

# Kitaru's model requires a creation time, an owner and an agent, which a chat log or a trace export lacks.
PLACEHOLDER_TIMESTAMP = datetime(1970, 1, 1, tzinfo=UTC)
_PLACEHOLDER_ID = uuid.UUID(int=0)
# Results and labels files store ids derived from this namespace, so it must not change.
_NAMESPACE = uuid.UUID("6b1f0c52-8f0e-4d5b-9a57-3e1c7d2a94b6")
_METADATA_KEYS = {"id", "name", "metadata"}
_ROLES = "system", "user", "assistant", "tool"


def derive_session_id(external_id: str) -> uuid.UUID:
    """Return `external_id` if it is a hyphenated UUID, and otherwise a UUID derived from it."""
    session_id = parse_uuid(external_id)
    if session_id and str(session_id) == external_id.lower():
        return session_id
    return uuid.uuid5(_NAMESPACE, ascii(external_id))


def build_session_fields(session_id: uuid.UUID) -> dict[str, Any]:
    ids = {"id": session_id, "owner_id": _PLACEHOLDER_ID, "agent_id": _PLACEHOLDER_ID, "number": 1}
    timestamps = {"created": PLACEHOLDER_TIMESTAMP, "updated": PLACEHOLDER_TIMESTAMP}
    return {**ids, **timestamps, "origin": "imported", "llm_call_count": 0, "tool_call_count": 0}


def parse_chat(record: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of a `NamedSession`."""
    # An exported table has null in the columns that a row lacks.
    non_null = {key: value for key, value in record.items() if value is not None}
    if "messages" in non_null or ("messages" in record and "inputs" not in non_null):
        (inputs, outputs), read_keys = _split_messages(record), {"messages", "system"}
    elif "inputs" in record and "outputs" in record:
        inputs, outputs, read_keys = record["inputs"], record["outputs"], {"inputs", "outputs"}
    else:
        raise InputError('The chat needs both "inputs" and "outputs". Set "outputs" to null if there was no answer.')
    metadata = record.get("metadata")
    if not isinstance(metadata, dict | None):
        raise InputError('"metadata" must be an object, such as {"channel": "email"}.')
    external_id = _get_string(record, "id")
    record_hash = hashlib.sha256(json.dumps(non_null, sort_keys=True).encode()).hexdigest()
    session = build_session_fields(derive_session_id(external_id or record_hash)) | {
        "status": "completed",
        "external_id": external_id,
        "name": _get_string(record, "name") or external_id,
        "metadata": metadata or {},
        "inputs": inputs,
        "outputs": outputs,
    }
    unread_keys = sorted(non_null.keys() - read_keys - _METADATA_KEYS)
    return {"session": session, "nodes": [], "record_hash": record_hash, "unread_keys": unread_keys}


def _split_messages(record: dict[str, Any]) -> tuple[Any, Any]:
    """Split `messages` into the session's inputs and its outputs, which are the trailing replies."""
    messages = record["messages"]
    if record.get("inputs") is not None or record.get("outputs") is not None:
        raise InputError('Set either "messages", or "inputs" and "outputs".')
    if not (isinstance(messages, list) and messages):
        raise InputError('"messages" must be a list of at least one message, such as {"role", "content"}.')
    for number, message in enumerate(messages, 1):
        role = message.get("role") if isinstance(message, dict) else None
        # A misspelled role would drop the message's tool calls, or the conversation's answer.
        if role is not None and role not in _ROLES and not parse_chat_message({"role": role, "content": "text"}):
            raise InputError(f"Message {number} has an unknown role. Use exactly one of: {', '.join(_ROLES)}.")
    if record.get("system"):
        messages = [{"role": "system", "content": record["system"]}, *messages]
    reply_index = len(messages) - len(list(takewhile(_is_reply, reversed(messages))))
    inputs, outputs = messages[:reply_index], messages[reply_index:]
    return {"messages": inputs} if inputs else None, {"messages": outputs} if outputs else None


def _is_reply(raw_message: object) -> bool:
    """With Vercel AI or a provider's built-in tools, one message holds the calls, their results and the reply."""
    message = parse_chat_message(raw_message)
    if not message or message.role != "assistant" or len(message.calls) > len(message.results):
        return False
    parts = [part for part in message.parts if isinstance(part, CallPart | TextPart)]
    return not message.calls or isinstance(parts[-1], TextPart)


def _get_string(record: dict[str, Any], key: str) -> str | None:
    value = record.get(key)
    if isinstance(value, bool | list | dict):
        raise InputError(f'"{key}" must be a string or a number, not {type(value).__name__}.')
    if isinstance(value, float) and value.is_integer():  # pandas writes 7.0 in a column that has missing values
        value = int(value)
    return None if value is None else str(value).strip() or None
