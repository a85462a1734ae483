"""Amazon Bedrock's Converse API, and Strands, which uses the same message format."""

from typing import Any

from kitaru_jev.transcript.messages import CallPart, MediaPart, Message, Part, ReasoningPart, ResultPart, TextPart
from kitaru_jev.transcript.parsing import rules
from kitaru_jev.transcript.parsing.fields import parse_parts
from kitaru_jev.transcript.parsing.rules import RunResult, ToolWrapper
from kitaru_jev.transcript.source import Located, Source, iter_objects

rules.IGNORED_FIELDS |= {"metadata", "trackingId", "tracking_id"}
rules.SETTING_FIELDS |= {"modelId", "inferenceConfig", "toolConfig", "additionalModelRequestFields"}
rules.TOKEN_COUNT_FIELDS |= {"inputTokens"}
rules.ANSWER_TOOLS.register_constant("strands_structured_output", "")


@rules.PARTS.register_by_key("toolUse", "toolResult")
def parse_tool_part(block: dict[str, Any], source: Source) -> list[Part] | None:
    match block:
        case {"toolUse": {"name": name} as tool_use}:
            return [CallPart(tool_use.get("toolUseId"), name, tool_use.get("input"), source)]
        case {"toolResult": dict(result)}:
            content = Located(result, source / "toolResult") / "content"
            return [ResultPart(result.get("toolUseId"), None, *content, result.get("status") == "error")]
    return None


@rules.PARTS.register_by_key("image", "video", "audio", "document")
def parse_media_part(block: dict[str, Any], source: Source) -> list[Part] | None:
    match list(block.items()):
        case [(_, {"source": {"text": _} | {"content": _}})]:
            return [TextPart(block, source)]
        case [(kind, {"source": dict()} as body)]:
            return [MediaPart(kind, body.get("name"), source)]
    return None


@rules.PARTS.register_by_key("json", "reasoningContent", "guardContent", "citationsContent")
@rules.PARTS.register_by_key("cachePoint", "toolAddition", "toolRemoval")
def parse_other_part(block: dict[str, Any], source: Source) -> list[Part] | None:
    match list(block.items()):
        case [("json", value)]:
            return [TextPart(value, source / "json")]
        case [("reasoningContent", _)]:
            return [ReasoningPart(source)]
        case [("guardContent", {"text": {"text": text}})]:
            return [TextPart(text, source / "guardContent" / "text" / "text")]
        case [("citationsContent", {"content": content})]:
            passages = iter_objects(content, source / "citationsContent" / "content")
            return [TextPart(*Located(*passage) / "text", is_mid_sentence=True) for passage in passages]
        case [("cachePoint" | "toolAddition" | "toolRemoval", _)]:
            return []
    return None


@rules.RESPONSES.register_by_key("stopReason")
def parse_converse_response(response: dict[str, Any], source: Source) -> list[Message] | None:
    return rules.MESSAGES.apply(*Located(response, source) / "output" / "message")


@rules.RESPONSES.register_by_key("contentBlockStart", "contentBlockDelta", "contentBlockStop")
@rules.RESPONSES.register_by_key("messageStart", "messageStop", "metadata")
def parse_stream_event(event: dict[str, Any], source: Source) -> list[Message] | None:
    parts: list[Part]
    match list(event.items()):
        case [("contentBlockStart", {"start": {"toolUse": dict(call)}, "contentBlockIndex": index})]:
            parts = [CallPart(call.get("toolUseId"), call.get("name"), None, source, index)]
        case [("contentBlockDelta", {"delta": {"toolUse": {"input": arguments}}, "contentBlockIndex": index})]:
            parts = [CallPart(None, None, arguments, source, index)]
        case [("contentBlockDelta", {"delta": dict(delta)})]:
            parts = parse_parts(delta, source / "contentBlockDelta" / "delta")
        case [("contentBlockStop" | "messageStart" | "messageStop", _)] | [("metadata", {"usage": _})]:
            return []
        case _:
            return None
    return [Message("assistant", parts, source, is_chunk=True)]


@rules.RUN_RESULTS.register_by_key("stop_reason", "stopReason")
def parse_strands_result(result: dict[str, Any], source: Source) -> RunResult | None:
    payload = Located(result, source)
    fields = {"type", "stop_reason", "stopReason", "metrics", "state", "interrupts", "message", "lastMessage"}
    for key in ("structured_output", "message", "lastMessage") if (payload / "metrics").value is not None else ():
        if isinstance(result.get(key), dict):
            return RunResult(payload / key, fields)
    return None


@rules.TOOL_RESULTS.register_by_key("toolUseId", "toolResult")
def unwrap_strands_tool_result(result: dict[str, Any], source: Source) -> ToolWrapper | None:
    if "toolResult" in result:
        return ToolWrapper(result["toolResult"], {"toolResult"})
    failed = result.get("status") == "error"
    return ToolWrapper(result["content"], {"toolUseId", "status", "content"}, failed) if "content" in result else None


@rules.TOOL_ARGUMENTS.register_by_key("toolUseId")
def unwrap_strands_tool_use(tool_use: dict[str, Any], source: Source) -> Located | None:
    return Located(tool_use, source) / "input" if tool_use.keys() == {"toolUseId", "name", "input"} else None
