"""AutoGen: AgentChat's messages and events, and the messages of its model clients."""

from typing import Any

from kitaru_jev.transcript.messages import CallPart, Message, Part, ReasoningPart, ResultPart
from kitaru_jev.transcript.parsing import rules
from kitaru_jev.transcript.parsing.fields import create_message, parse_parts
from kitaru_jev.transcript.parsing.rules import RunResult, ToolWrapper
from kitaru_jev.transcript.source import Located, Source, iter_objects

rules.STATE_FIELDS |= {"stop_reason"}

_CONTENT_TYPES = "TextMessage", "MultiModalMessage", "StopMessage", "HandoffMessage", "CodeGenerationEvent"
_EVENT_TYPES = "ThoughtEvent", "MemoryQueryEvent", "UserInputRequestedEvent", "SelectSpeakerEvent", "SelectorEvent"


def _parse_content(fields: dict[str, Any], source: Source) -> list[Part]:
    """Parse `content`, which is either a message body or a list of tool calls."""
    content, content_source = Located(fields, source) / "content"
    calls = [
        CallPart(item.get("id"), item.get("name"), item["arguments"], item_source)
        for item, item_source in iter_objects(content, content_source)
        if "arguments" in item
    ]
    return [*calls] if calls and len(calls) == len(content) else parse_parts(content, content_source)


@rules.MESSAGES.register_by_tag("type", *_CONTENT_TYPES, "UserMessage", "AssistantMessage", "ToolCallRequestEvent")
def parse_agent_message(fields: dict[str, Any], source: Source) -> list[Message] | None:
    if "content" not in fields or not isinstance(speaker := fields.get("source"), str):
        return None
    is_user = fields.get("type") == "UserMessage" or speaker in ("user", "user_proxy")
    return [create_message("user" if is_user else "assistant", _parse_content(fields, source), source, speaker)]


@rules.MESSAGES.register_by_key("source")
def parse_structured_message(fields: dict[str, Any], source: Source) -> list[Message] | None:
    """Match by key, because the `type` includes the name of a user-defined class."""
    return parse_agent_message(fields, source) if "models_usage" in fields else None


@rules.MESSAGES.register_by_tag("type", "ToolCallExecutionEvent", "FunctionExecutionResultMessage")
def parse_tool_results(fields: dict[str, Any], source: Source) -> list[Message]:
    results = [
        ResultPart(item.get("call_id"), item.get("name"), *Located(item, path) / "content", bool(item.get("is_error")))
        for item, path in iter_objects(fields.get("content"), source / "content")
    ]
    return [Message("tool", results, source)]


@rules.MESSAGES.register_by_tag("type", "ToolCallSummaryMessage")
def parse_tool_summary(fields: dict[str, Any], source: Source) -> list[Message]:
    """An agent that does not reflect on its tool results returns them as its reply."""
    return [Message("assistant", parse_parts(*Located(fields, source) / "content"), source, speaker=fields["type"])]


@rules.MESSAGES.register_by_tag("type", "CodeExecutionEvent")
def parse_code_execution(fields: dict[str, Any], source: Source) -> list[Message]:
    result = Located(fields, source) / "result"
    failed = (result / "exit_code").value not in (0, None)
    return [Message("tool", [ResultPart(None, "code_execution", *result / "output", failed)], source)]


@rules.MESSAGES.register_by_tag("type", *_EVENT_TYPES, "ModelClientStreamingChunkEvent")
def parse_internal_event(fields: dict[str, Any], source: Source) -> list[Message]:
    """Stream chunks can be skipped, because the complete message follows them."""
    return [Message("assistant", [ReasoningPart(source)], source)] if fields["type"] == "ThoughtEvent" else []


@rules.RESPONSES.register_by_key("cached")
def parse_create_result(result: dict[str, Any], source: Source) -> list[Message] | None:
    is_result = result.keys() >= {"finish_reason", "content"}
    return [create_message("assistant", _parse_content(result, source), source)] if is_result else None


@rules.RUN_RESULTS.register_by_key("chat_message")
def parse_agent_response(response: dict[str, Any], source: Source) -> RunResult | None:
    answer = Located(response, source) / "chat_message"
    return RunResult(answer, {"inner_messages"}) if "inner_messages" in response else None


@rules.TOOL_RESULTS.register_by_key("call_id")
def unwrap_execution_result(result: dict[str, Any], source: Source) -> ToolWrapper | None:
    fields = {"call_id", "name", "content", "is_error"}
    if not result.keys() >= fields:
        return None
    return ToolWrapper(result["content"], fields, bool(result["is_error"]), result["name"])
