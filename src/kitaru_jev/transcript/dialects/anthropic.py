"""Anthropic's Messages API, and the Claude Agent SDK."""

from typing import Any

from kitaru_jev.transcript.messages import (
    CallPart,
    ExtraField,
    MediaPart,
    Message,
    Part,
    ReasoningPart,
    ResultPart,
    TextPart,
)
from kitaru_jev.transcript.parsing import rules
from kitaru_jev.transcript.parsing.fields import has_only_fields, parse_parts, register_text_part
from kitaru_jev.transcript.parsing.rules import RunResult
from kitaru_jev.transcript.source import Located, Source

rules.IGNORED_FIELDS |= {"cache_control", "citations", "container", "context_management"}
rules.IGNORED_FIELDS |= {"stop_reason", "stop_sequence"}
rules.SETTING_FIELDS |= {"thinking", "stop_sequences", "betas", "anthropic_version"}
rules.SYSTEM_PROMPTS.register_path("system")
register_text_part("incomplete_text", key="text")

_SERVER_TOOLS = "web_search", "web_fetch", "code_execution", "bash_code_execution", "text_editor_code_execution"
_SERVER_RESULT_TYPES = [f"{tool}_tool_result" for tool in (*_SERVER_TOOLS, "tool_search", "advisor")]


@rules.PARTS.register_by_tag("type", "tool_use", "server_tool_use", "mcp_tool_use")
def parse_tool_use_part(block: dict[str, Any], source: Source) -> list[Part] | None:
    arguments = block.get("input") or block.get("partial_json") or block.get("input")
    call = CallPart(block.get("id"), block.get("name"), arguments, source, block.get("index"))
    return [call] if "name" in block else None


@rules.PARTS.register_by_tag("type", "incomplete_tool_use", "incomplete_server_tool_use", "incomplete_mcp_tool_use")
def parse_incomplete_tool_use(block: dict[str, Any], source: Source) -> list[Part]:
    return [CallPart(block.get("tool_use_id"), block.get("name"), block.get("partial_json"), source)]


@rules.PARTS.register_by_tag("type", "tool_result", "mcp_tool_result", *_SERVER_RESULT_TYPES)
def parse_tool_result_part(block: dict[str, Any], source: Source) -> list[Part] | None:
    if "tool_use_id" not in block:
        return None
    content = Located(block, source) / "content"
    failed = block.get("is_error") is True or (content / "type").value == f"{block['type']}_error"
    return [ResultPart(block["tool_use_id"], None, *content, failed)]


@rules.PARTS.register_by_tag("type", "text")
def parse_system_reminder(block: dict[str, Any], source: Source) -> list[Part] | None:
    """The Agent SDK injects each reminder into a user message as a separate block."""
    text = block.get("text")
    if not isinstance(text, str) or not text.startswith("<system-reminder>"):
        return None
    _, closing_tag, suffix = text.partition("</system-reminder>")
    return [ExtraField("system-reminder", None, source)] if closing_tag and not suffix.strip() else None


@rules.PARTS.register_by_tag("type", "thinking", "redacted_thinking", "incomplete_thinking")
def parse_thinking_part(block: dict[str, Any], source: Source) -> list[Part] | None:
    is_thinking = "thinking" in block or has_only_fields(block, "data", "content", "text", "signature", "provider_name")
    return [ReasoningPart(source)] if is_thinking else None


@rules.PARTS.register_by_tag("type", "image", "document", "container_upload")
def parse_media_part(block: dict[str, Any], source: Source) -> list[Part] | None:
    media = Located(block, source) / "source"
    match media.value:
        case {"type": "text" | "content"}:
            return [TextPart(block, source)]
        case {"type": str()}:
            return [MediaPart(block["type"], block.get("title") or media.value.get("url"), source)]
    return [MediaPart("file", None, source)] if block["type"] == "container_upload" else None


@rules.PARTS.register_by_tag("type", "search_result")
def parse_search_result(block: dict[str, Any], source: Source) -> list[Part]:
    return [TextPart(block, source)]


@rules.PARTS.register_by_tag("type", "compaction", "fallback", "mcp_tool_listing", "tool_addition", "tool_removal")
def skip_metadata_block(block: dict[str, Any], source: Source) -> list[Part] | None:
    fields = "content", "encrypted_content", "signature", "tool_changes", "from", "from_", "to", "trigger", "tool"
    return [] if has_only_fields(block, *fields, "tools", "mcp_server_name") else None


@rules.PARTS.register_by_tag("type", "input_json_delta")
def parse_arguments_delta(delta: dict[str, Any], source: Source) -> list[Part]:
    return [CallPart(None, None, delta.get("partial_json"), source, delta.get("index"))]


@rules.RESPONSES.register_by_tag("type", "content_block_start", "content_block_delta")
def parse_stream_event(event: dict[str, Any], source: Source) -> list[Message] | None:
    parts: list[Part]
    match event:
        case {"content_block": dict(block), "index": index}:
            parts = parse_parts([block | {"index": index}], (source / "content_block").to_final())
        case {"delta": {"type": "text_delta", "text": text}}:
            parts = [TextPart(text, source / "delta" / "text")]
        case {"delta": {"type": "input_json_delta", "partial_json": arguments}, "index": index}:
            parts = [CallPart(None, None, arguments, source, index)]
        case _:
            parts = []
    return [Message("assistant", parts, source, is_chunk=True)]


@rules.RESPONSES.register_by_tag("type", "message_start", "message_delta", "message_stop", "content_block_stop", "ping")
def skip_stream_boundary(event: dict[str, Any], source: Source) -> list[Message] | None:
    return None if event["type"] == "ping" and len(event) > 1 else []


@rules.MESSAGES.register_by_tag("type", "user", "assistant")
def parse_agent_sdk_message(fields: dict[str, Any], source: Source) -> list[Message] | None:
    inner = Located(fields, source) / "message"
    return rules.MESSAGES.apply(*inner) if (inner / "role").value == fields["type"] else None


@rules.RUN_RESULTS.register_by_key("num_turns")
def parse_agent_sdk_result(result: dict[str, Any], source: Source) -> RunResult | None:
    if "subtype" not in result:
        return None
    fields = {"type", "subtype", "is_error", "num_turns", "duration_ms", "duration_api_ms", "session_id", "uuid"}
    fields |= {"total_cost_usd", "usage", "modelUsage", "stop_reason", "result"}
    answer = Located(result, source) / ("result" if result.get("structured_output") is None else "structured_output")
    return RunResult(answer._replace(value=None) if result.get("is_error") else answer, fields)
