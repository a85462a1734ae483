"""Vercel's AI SDK, versions 4 to 7, and Mastra, which is built on it."""

from typing import Any

from kitaru_jev.text import is_blank
from kitaru_jev.transcript.messages import CallPart, MediaPart, Message, Part, ReasoningPart, ResultPart, TextPart
from kitaru_jev.transcript.parsing import rules
from kitaru_jev.transcript.parsing.fields import has_only_fields, parse_message, parse_parts, wrap_in_message
from kitaru_jev.transcript.parsing.rules import RunResult, ToolWrapper
from kitaru_jev.transcript.source import Located, Source, iter_objects

rules.IGNORED_FIELDS |= {"providerMetadata", "providerOptions", "experimental_providerMetadata", "state", "createdAt"}
rules.IGNORED_FIELDS |= {"finishReason", "toolCallId", "toolName", "threadId", "resourceId"}
rules.SETTING_FIELDS |= {"maxTokens", "maxOutputTokens", "maxRetries", "maxSteps", "toolChoice", "stopWhen", "topP"}
rules.SETTING_FIELDS |= {"providerOptions", "schema", "output", "mode", "abortSignal", "experimental_telemetry"}
rules.TOKEN_COUNT_FIELDS |= {"promptTokens"}
rules.NODE_TOOL.register_path("ai.toolCall.name")
rules.NODE_CALL_ID.register_path("ai.toolCall.id")
rules.NODE_PROMPT.register_path("ai.prompt.messages")
rules.NODE_SYSTEM_PROMPT.register_path("instructions")
rules.TOOL_NAMES.register_constant("ai.toolCall", "")

_RESULT_FIELDS = {"text", "content", "object", "output", "_output", "experimental_output", "resolvedOutput", "steps"}
_RESULT_FIELDS |= {"finishReason", "rawFinishReason", "usage", "totalUsage", "warnings", "request", "response"}
_RESULT_FIELDS |= {"rawResponse", "responseMessages", "providerMetadata", "experimental_providerMetadata", "logprobs"}
_RESULT_FIELDS |= {"reasoning", "reasoningText", "reasoningDetails", "toolCalls", "toolResults", "roundtrips"}
_RESULT_FIELDS |= {"staticToolCalls", "staticToolResults", "dynamicToolCalls", "dynamicToolResults", "finalStep"}
_RESULT_FIELDS |= {"sources", "files", "traceId", "spanId", "runId", "messages", "rememberedMessages"}
_STRUCTURED_OUTPUT_KEYS = "object", "_output", "output", "experimental_output"
_ERROR_OUTPUT_TYPES = "error-text", "error-json", "execution-denied"


def _parse_calls(calls: Any, source: Source) -> list[Part]:
    return [part for item, item_source in iter_objects(calls, source) for part in _parse_call(item, item_source)]


def _parse_call(item: dict[str, Any], source: Source) -> list[Part]:
    if isinstance(item.get("payload"), dict):  # Mastra
        item, source = item["payload"], source / "payload"
    if "toolName" not in item:  # Mistral's JavaScript SDK uses `toolCalls` for calls in OpenAI's format
        return rules.MESSAGE_FIELDS["tool_calls"]([item], source.to_final())
    call = CallPart(item.get("toolCallId"), item["toolName"], item.get("input", item.get("args")), source)
    return [call, ResultPart(call.id, call.name, item["result"], source / "result")] if "result" in item else [call]


def _parse_results(results: Any, source: Source) -> list[Part]:
    items = (Located(*item) / "payload" if "payload" in item[0] else item for item in iter_objects(results, source))
    return [part for item, item_source in items if isinstance(item, dict) for part in _parse_result(item, item_source)]


def _parse_result(part: dict[str, Any], source: Source) -> list[Part]:
    key = next((key for key in ("output", "result", "error") if key in part), "output")
    failed = part.get("type") == "tool-error" or part.get("isError") is True
    return [ResultPart(part.get("toolCallId"), part.get("toolName"), part.get(key), source / key, failed)]


rules.MESSAGE_FIELDS |= {"toolCalls": _parse_calls, "toolInvocations": _parse_calls, "toolResults": _parse_results}


@rules.PARTS.register_by_tag("type", "tool-call", "tool-result", "tool-error", "tool-invocation")
def parse_tool_part(part: dict[str, Any], source: Source) -> list[Part] | None:
    if part["type"] == "tool-invocation":
        return _parse_calls([part.get("toolInvocation")], (source / "toolInvocation").to_final()) or None
    if "toolName" not in part and "toolCallId" not in part:
        return None
    return _parse_call(part, source) if part["type"] == "tool-call" else _parse_result(part, source)


@rules.PARTS.register_by_key("toolCallId")
def parse_ui_tool_part(part: dict[str, Any], source: Source) -> list[Part] | None:
    """Parse a part that contains both a call and its result. Its `type` is `tool-` followed by the tool name."""
    if not isinstance(part.get("state"), str) or not isinstance(part.get("type"), str):
        return None
    name = part.get("toolName") or part["type"].removeprefix("tool-")
    call = CallPart(part["toolCallId"], name, part.get("input"), source)
    match part:
        case {"state": "output-available"}:
            return [call, ResultPart(call.id, call.name, part.get("output"), source / "output")]
        case {"state": "output-error"}:
            return [call, ResultPart(call.id, call.name, part.get("errorText"), source, failed=True)]
        case {"state": "output-denied"} | {"approval": {"approved": False}}:
            reason = (Located(part, source) / "approval" / "reason").value or "The call was denied."
            return [call, ResultPart(call.id, call.name, reason, source, failed=True)]
    return [call]


@rules.PARTS.register_by_tag("type", "image", "file", "media", "image-data", "image-file-id")
@rules.PARTS.register_by_tag("type", "file-data", "file-url", "file-id")
def parse_media_part(part: dict[str, Any], source: Source) -> list[Part] | None:
    if part.keys().isdisjoint(("image", "mediaType", "mimeType", "fileId")) and "-" not in part["type"]:
        return None
    if not has_only_fields(part, "image", "mediaType", "mimeType", "fileId", "data", "url", "filename", "file"):
        return None
    is_image = part["type"].startswith("image") or str(part.get("mediaType")).startswith("image/")
    return [MediaPart("image" if is_image else "file", part.get("filename") or part.get("url"), source)]


@rules.PARTS.register_by_tag("type", "step-start", "source", "source-url", "source-document", "redacted-reasoning")
@rules.PARTS.register_by_tag("type", "tool-approval-request", "tool-approval-response")
def parse_non_content_part(part: dict[str, Any], source: Source) -> list[Part] | None:
    """Approval parts can be skipped, because the result of a denied call records the denial."""
    if part["type"] == "source" and "sourceType" not in part and not has_only_fields(part, "source"):
        return None
    return [ReasoningPart(source)] if part["type"] == "redacted-reasoning" else []


@rules.PARTS.register_by_key("format")
def parse_mastra_content(content: dict[str, Any], source: Source) -> list[Part] | None:
    return parse_parts(content["parts"], source / "parts") if content["format"] == 2 and "parts" in content else None


@rules.MESSAGES.register_by_key("toolCallId")
def wrap_call_without_role(item: dict[str, Any], source: Source) -> list[Message] | None:
    if "toolName" not in item or "role" in item or item.get("type") == "tool-input-start":
        return None
    return wrap_in_message(rules.PARTS.apply(item, source) or _parse_call(item, source), source)


@rules.RESPONSES.register_by_tag("type", "text-start", "text-delta", "text-end")
@rules.RESPONSES.register_by_tag("type", "reasoning-start", "reasoning-delta", "reasoning-end")
@rules.RESPONSES.register_by_tag("type", "tool-input-start", "tool-input-delta", "tool-input-end")
@rules.RESPONSES.register_by_tag("type", "start", "finish", "start-step", "finish-step")
def parse_stream_part(part: dict[str, Any], source: Source) -> list[Message] | None:
    """The `tool-input-*` chunks can be skipped, because the complete call follows them."""
    if part["type"] in ("start", "finish") and len(part) > 1 and part.keys().isdisjoint(("messageId", "finishReason")):
        return None
    keys = [key for key in ("text", "delta", "textDelta") if key in part and part["type"] == "text-delta"]
    return [Message("assistant", [TextPart(part[key], source / key) for key in keys], source, is_chunk=True)]


@rules.RUN_RESULTS.register_by_key("finishReason", "steps", "toolCalls")
def parse_generation_result(result: dict[str, Any], source: Source) -> RunResult | None:
    steps = [step for step in iter_objects(result.get("steps"), source / "steps") if "finishReason" in step[0]]
    output_keys = [key for key in _STRUCTURED_OUTPUT_KEYS if not is_blank(result.get(key))]
    is_result = "finishReason" in result or steps or ("toolCalls" in result and "text" in result)
    has_messages = result.get("messages") or (Located(result, source) / "response" / "messages").value
    is_empty_result = result.keys() <= _RESULT_FIELDS and not has_messages
    if not is_result or not (output_keys or steps or "text" in result or is_empty_result):
        return None
    history = [_parse_step(step, step_source) for step, step_source in steps or [(result, source)]]
    if not output_keys and "text" not in result:  # `text` is a getter, which some recorders do not serialize
        return RunResult(Located(history[-1].content, history[-1].content_source), _RESULT_FIELDS, history)
    return RunResult(Located(result, source) / (output_keys[0] if output_keys else "text"), _RESULT_FIELDS, history)


def _parse_step(step: dict[str, Any], source: Source) -> Message:
    keys = ("content",) if isinstance(step.get("content"), list) else ("text", "toolCalls", "toolResults")
    return parse_message("assistant", {key: step.get(key) for key in keys}, source)


@rules.TOOL_RESULTS.register_by_tag("type", "text", "json", "content", *_ERROR_OUTPUT_TYPES)
def unwrap_tool_output(output: dict[str, Any], source: Source) -> ToolWrapper | None:
    if output["type"] == "execution-denied":
        return ToolWrapper(output.get("reason") or "The call was denied.", {"type", "reason"}, failed=True)
    failed = output["type"] in _ERROR_OUTPUT_TYPES
    return ToolWrapper(output["value"], {"type", "value"}, failed) if "value" in output else None
