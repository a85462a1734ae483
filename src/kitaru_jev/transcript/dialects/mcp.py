"""Tool results of the Model Context Protocol."""

from typing import Any

from kitaru_jev.text import is_blank
from kitaru_jev.transcript.messages import MediaPart, Part, TextPart, join_content
from kitaru_jev.transcript.parsing import rules
from kitaru_jev.transcript.parsing.fields import parse_parts
from kitaru_jev.transcript.parsing.rules import ToolWrapper
from kitaru_jev.transcript.source import Source, decode_json

rules.IGNORED_FIELDS |= {"_meta", "isError", "is_error"}
# The Python SDK's text for an exception. CrewAI and smolagents use the same prefix.
rules.register_error_text(lambda text: text.startswith("Error executing tool"))

_STRUCTURED_CONTENT_KEYS = "structuredContent", "structured_content"


@rules.PARTS.register_by_tag("type", "image", "audio", "resource", "resource_link")
def parse_media_part(block: dict[str, Any], source: Source) -> list[Part] | None:
    match block:
        case {"type": "image" | "audio" as kind, "data": _, "mimeType": _}:
            return [MediaPart(kind, None, source)]
        case {"resource": {"text": _}} | {"type": "resource_link"}:
            return [TextPart(block, source)]
        case {"resource": {"blob": _, "uri": uri}}:
            return [MediaPart("file", uri, source)]
    return None


@rules.TOOL_RESULTS.register_by_key("isError", "is_error", "content")
def unwrap_call_tool_result(result: dict[str, Any], source: Source) -> ToolWrapper | None:
    failed = result.get("isError") is True or result.get("is_error") is True
    blocks = result.get("content")
    parts = parse_parts(blocks, source) if isinstance(blocks, list) and all(isinstance(b, dict) for b in blocks) else []
    # A server that has structured content repeats it as text, for older clients.
    content = decode_json(join_content(parts))
    duplicate_fields = {key for key in _STRUCTURED_CONTENT_KEYS if result.get(key) in (content, {"result": content})}
    fields = {"content", "isError", "is_error", "resultType", "result_type", "_meta", "meta", *duplicate_fields}
    is_only_content = all(key in fields or is_blank(value) for key, value in result.items())
    if is_only_content and parts and all(isinstance(part, TextPart | MediaPart) for part in parts):
        return ToolWrapper(blocks, fields, failed, hidden_fields={"_meta", "meta"})
    return ToolWrapper(result, failed=True) if failed else None
