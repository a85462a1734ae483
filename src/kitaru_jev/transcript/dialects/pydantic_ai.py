"""Pydantic AI's messages and run results."""

from typing import Any

from kitaru_jev.transcript.messages import CallPart, MediaPart, Message, Part, ReasoningPart, ResultPart, Role, TextPart
from kitaru_jev.transcript.parsing import rules
from kitaru_jev.transcript.parsing.fields import create_message, parse_messages, parse_parts
from kitaru_jev.transcript.parsing.rules import RunResult
from kitaru_jev.transcript.source import Located, Source, iter_objects

rules.NODE_INPUTS.register_path("tool_arguments")
rules.NODE_OUTPUTS.register_path("tool_response")

_ROLES: dict[str, Role] = {"system-prompt": "system", "instruction": "system", "user-prompt": "user", "speech": "user"}


@rules.MESSAGES.register_by_tag("kind", "request", "response")
def parse_model_message(fields: dict[str, Any], source: Source) -> list[Message] | None:
    """A request can contain system, user and tool parts, so each part becomes a separate message."""
    raw_parts = fields.get("parts")
    if not isinstance(raw_parts, list) or not all(isinstance(part, dict) and "part_kind" in part for part in raw_parts):
        return None
    if fields["kind"] == "response":
        return [create_message("assistant", parse_parts(fields["parts"], source / "parts"), source)]
    instructions = Located(fields, source) / "instructions"
    messages = [Message("system", [TextPart(*instructions)], source)] if instructions.value else []
    for part, part_source in iter_objects(fields["parts"], source / "parts"):
        parts = rules.PARTS.apply(part, part_source)
        role = "unknown" if parts is None else _ROLES.get(str(part.get("part_kind")), "tool")
        messages.append(Message(role, [TextPart(part, part_source)] if parts is None else parts, part_source))
        messages[-1].raw = Located(part, part_source)
    return messages


@rules.PARTS.register_by_tag("part_kind", "text", "system-prompt", "instruction", "user-prompt")
@rules.PARTS.register_by_tag("kind", "text-content")
def parse_text_part(part: dict[str, Any], source: Source) -> list[Part]:
    return parse_parts(part.get("content"), source / "content")


@rules.PARTS.register_by_tag("part_kind", "speech")
def parse_speech_part(part: dict[str, Any], source: Source) -> list[Part]:
    transcript = Located(part, source) / "transcript"
    return [TextPart(*transcript) if transcript.value else MediaPart("audio", None, source)]


@rules.PARTS.register_by_tag("part_kind", "tool-call", "builtin-tool-call")
def parse_tool_call_part(part: dict[str, Any], source: Source) -> list[Part]:
    return [CallPart(part.get("tool_call_id"), part.get("tool_name"), part.get("args"), source)]


@rules.PARTS.register_by_tag("part_kind", "tool-return", "builtin-tool-return", "retry-prompt")
def parse_tool_return_part(part: dict[str, Any], source: Source) -> list[Part]:
    if part.get("tool_name") is None:  # a retry of the final answer, not of a tool call
        return []
    failed = part["part_kind"] == "retry-prompt" or part.get("outcome") in ("failed", "denied", "interrupted")
    return [ResultPart(part.get("tool_call_id"), part["tool_name"], part.get("content"), source / "content", failed)]


@rules.PARTS.register_by_tag("part_kind", "thinking", "compaction", "tool-availability-delta")
@rules.PARTS.register_by_tag("kind", "cache-point")
def parse_non_content_part(part: dict[str, Any], source: Source) -> list[Part]:
    return [ReasoningPart(source)] if part.get("part_kind") == "thinking" else []


@rules.PARTS.register_by_tag("kind", "image-url", "audio-url", "video-url", "document-url", "binary", "uploaded-file")
@rules.PARTS.register_by_tag("part_kind", "file")
def parse_media_part(part: dict[str, Any], source: Source) -> list[Part] | None:
    if part.get("kind") == "binary" and "media_type" not in part:
        return None
    media_type = part.get("media_type") or (Located(part, source) / "content" / "media_type").value
    kind = str(part["kind"] if "url" in part and "kind" in part else media_type)
    kind = kind.removesuffix("-url").partition("/")[0]
    return [MediaPart.from_modality(kind, part.get("url"), source)]


@rules.RUN_RESULTS.register_by_key("_state", "_new_message_index")
def parse_run_result(result: dict[str, Any], source: Source) -> RunResult | None:
    if "output" not in result:
        return None
    fields = {"_state", "_new_message_index", "_output_tool_name", "_traceparent_value", "_new_messages_serialized"}
    payload = Located(result, source)
    return RunResult(payload / "output", fields, parse_messages(*payload / "_state" / "message_history"))


@rules.ANSWER_TOOLS.register_by_type(str)
def match_output_tool(name: str, source: Source) -> str | None:
    """With several output types, each tool is named `final_result_` followed by the class name."""
    prefix, _, output_type = name.partition("final_result_")
    return "" if name == "final_result" or (not prefix and output_type[:1].isupper()) else None
