"""The message format that most providers share: an object with `role` and `content` or `parts`."""

from typing import Any

from kitaru_jev.text import is_blank
from kitaru_jev.transcript.messages import ExtraField, Message, Part, ResultPart
from kitaru_jev.transcript.parsing import rules
from kitaru_jev.transcript.parsing.fields import get_role, has_body, parse_message, parse_parts, parse_text_field
from kitaru_jev.transcript.source import Located, Source, find_lost_text

rules.ROLES |= {"system": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
rules.MESSAGE_FIELDS |= {"content": parse_parts, "parts": parse_parts, "text": parse_parts}
rules.IGNORED_FIELDS |= {"role", "type", "id", "name", "index", "model", "usage", "timestamp"}
rules.SETTING_FIELDS |= {"model", "tools", "stream", "temperature", "top_p", "top_k", "max_tokens", "stop", "seed"}
rules.PROMPTS.register_path("prompt")


@rules.PARTS.register_by_tag("type", "text")
def parse_text_part(part: dict[str, Any], source: Source) -> list[Part] | None:
    # Anthropic splits a sentence into separate parts at each cited passage.
    return parse_text_field(part, "text", source, is_mid_sentence=bool(part.get("citations")))


@rules.MESSAGES.register_by_key("role")
def parse_role_message(fields: dict[str, Any], source: Source) -> list[Message] | None:
    role = get_role(fields["role"])
    if role is None or not has_body(fields):
        return None
    return [parse_tool_message(fields, source) if role == "tool" else parse_message(role, fields, source)]


def parse_tool_message(fields: dict[str, Any], source: Source) -> Message:
    """Parse a message with role `tool`. Its body is one result, or a list of result parts."""
    key = next((key for key in ("content", "parts", "blocks", "text") if not is_blank(fields.get(key))), "content")
    body = fields.get(key)
    parts = parse_parts(body, source / key) if isinstance(body, list) else []
    results = [part.value for part in parts if isinstance(part, ResultPart)]
    if parts and len(results) == len(parts):
        lost_sources = find_lost_text(Located(body, source / key), *results)
        return Message("tool", [*parts, *map(ExtraField.from_source, lost_sources)], source)
    kwargs = fields["additional_kwargs"] if isinstance(fields.get("additional_kwargs"), dict) else {}
    call_id = fields.get("tool_call_id") or fields.get("toolCallId") or kwargs.get("tool_call_id") or fields.get("id")
    # LangChain sets `status`, Agno `tool_call_error`, and agent SDKs copy the other two flags from MCP.
    failed = fields.get("status") == "error" or True in map(fields.get, ("tool_call_error", "is_error", "isError"))
    name = fields.get("name") or fields.get("tool_name") or fields.get("toolName")
    extra_keys = sorted(fields.keys() - rules.IGNORED_FIELDS - {key, "additional_kwargs"})
    extras = [ExtraField(extra, fields[extra], source / extra) for extra in extra_keys if not is_blank(fields[extra])]
    return Message("tool", [ResultPart(call_id, name, body, source / key, failed), *extras], source)
