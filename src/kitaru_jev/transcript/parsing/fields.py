"""Parse a message's fields and parts. Recorders mix dialects, so each part is dispatched separately."""

from typing import Any

from kitaru_jev.text import is_blank
from kitaru_jev.transcript.messages import (
    CallPart,
    ExtraField,
    MediaPart,
    Message,
    Part,
    ReasoningPart,
    ResultPart,
    Role,
    TextPart,
    UnknownPart,
    join_content,
)
from kitaru_jev.transcript.parsing import rules
from kitaru_jev.transcript.source import Located, Source, find_lost_text, to_canonical_json


def get_role(name: object) -> Role | None:
    return rules.ROLES.get(name.lower()) if isinstance(name, str) else None


def has_only_fields(fields: dict[str, Any], *names: str) -> bool:
    """Return whether all fields but `names` are blank or ignored. This rejects user data that shares a part's tag."""
    return all(is_blank(fields[name]) for name in fields.keys() - rules.IGNORED_FIELDS - {*names})


def has_body(fields: dict[str, Any]) -> bool:
    return not rules.MESSAGE_FIELDS.keys().isdisjoint(fields)


def parse_parts(body: Any, source: Source) -> list[Part]:
    """Parse a message `body`: a string, a list of parts, a single part or a structured value."""
    if isinstance(body, list):
        return [part for index, item in enumerate(body) for part in _parse_part(item, source / index)]
    parts = rules.PARTS.apply(body, source) if isinstance(body, dict) else None
    if not parts or any(isinstance(part, ExtraField | ReasoningPart) for part in parts):
        return [TextPart(body, source)]
    return [TextPart(body, source)] if _has_lost_text(Located(body, source), parts) else parts


def parse_text_field(
    part: dict[str, Any], key: str, source: Source, is_mid_sentence: bool = False
) -> list[Part] | None:
    """Parse a `part` whose text is in the field `key`, or return None if it has no such field."""
    if key not in part:
        return None
    extra_names = (name for name in sorted(part.keys() - rules.IGNORED_FIELDS) if name != key)
    extras = (ExtraField(name, part[name], source / name) for name in extra_names if not is_blank(part[name]))
    return [TextPart(part[key] or "", source / key, is_mid_sentence), *extras]


def register_text_part(*tags: str, key: str) -> None:
    """Register the parts whose `type` is one of `tags` and whose text is in the field `key`."""
    rules.PARTS.register_by_tag("type", *tags)(lambda part, source: parse_text_field(part, key, source))


def parse_message(role: Role, fields: dict[str, Any], source: Source, is_chunk: bool = False) -> Message:
    parts: list[Part] = []
    for name in sorted(fields.keys() - rules.IGNORED_FIELDS):
        if (value := fields[name]) is None or value in ("", [], {}):
            continue
        parser = rules.MESSAGE_FIELDS.get(name)
        field_parts: list[Part] = parser(value, source / name) if parser else [ExtraField(name, value, source / name)]
        parts = _merge_parts(parts, field_parts) if parts else field_parts
    speaker = fields.get("name") or fields.get("author") or fields.get("phase")
    return create_message(role, parts, source, speaker, is_chunk)


def parse_messages(value: Any, source: Source) -> list[Message]:
    """Parse a list that is known to contain messages. An unrecognised item becomes a message with role `unknown`."""
    messages = []
    for index, item in enumerate(value) if isinstance(value, list) else ():
        parsed = rules.MESSAGES.apply(item, source / index)
        messages += [Message.from_content("unknown", item, source / index)] if parsed is None else parsed
    return messages


def create_message(
    role: Role, parts: list[Part], source: Source, speaker: Any = None, is_chunk: bool = False
) -> Message:
    """Create a message, applying `INLINE_PARTS` to the text of a complete assistant message."""
    if role == "assistant" and not is_chunk:
        parts = [inline_part for part in parts for inline_part in _split_inline_parts(part)]
    return Message(role, parts, source, speaker, is_chunk)


def wrap_in_message(parts: list[Part] | None, source: Source) -> list[Message] | None:
    """Infer a role for the `parts` of a call, result or reasoning item that a message list contains directly."""
    if parts is None:
        return None
    is_result = all(isinstance(part, ResultPart) for part in parts)
    return [Message("tool" if is_result else "assistant", parts, source)] if parts else []


def _parse_part(item: Any, source: Source) -> list[Part]:
    if isinstance(item, str):
        return [TextPart(item, source)]
    parts = rules.PARTS.apply(item, source)
    return [UnknownPart(item, source)] if parts is None else parts


def _has_lost_text(payload: Located, parts: list[Part]) -> bool:
    """Return whether `payload` has free text that `parts` lack. Media is exempt: it is always reported as left out."""
    if any(isinstance(part, MediaPart) for part in parts):
        return False
    values = (part.value for part in parts if isinstance(part, TextPart | ResultPart | UnknownPart))
    return bool(find_lost_text(payload, *values, *(part.arguments for part in parts if isinstance(part, CallPart))))


def _split_inline_parts(part: Part) -> list[Part]:
    inline_parts = rules.INLINE_PARTS.apply(part.value, part.source) if isinstance(part, TextPart) else None
    return [part] if inline_parts is None else inline_parts


def _merge_parts(parts: list[Part], new_parts: list[Part]) -> list[Part]:
    """Append `new_parts` without duplicates. Frameworks repeat a message's text and calls in several fields."""
    if (content := join_content(new_parts)) is not None and content == join_content(parts):
        new_parts = [part for part in new_parts if not isinstance(part, TextPart)]
    new_keys = {_get_part_key(part) for part in new_parts if isinstance(part, CallPart | ResultPart)}
    unique_parts = [p for p in parts if not isinstance(p, CallPart | ResultPart) or _get_part_key(p) not in new_keys]
    return unique_parts + new_parts


def _get_part_key(part: CallPart | ResultPart) -> tuple[type, str]:
    if part.id or part.name is None:
        return type(part), str(part.id or part.source)
    return type(part), str(part.name) + to_canonical_json(part.arguments if isinstance(part, CallPart) else part.value)
