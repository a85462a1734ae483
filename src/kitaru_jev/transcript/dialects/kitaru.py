"""Kitaru's adapters: LangGraph, OpenAI Agents, Claude Agent SDK, Vercel AI and Mastra, and its voice importer.

The Pydantic AI adapter records that framework's native messages.
"""

from typing import Any

from kitaru_jev.transcript.messages import Message
from kitaru_jev.transcript.parsing import rules
from kitaru_jev.transcript.parsing.fields import parse_messages
from kitaru_jev.transcript.parsing.rules import RunResult, ToolWrapper, TruncationMarker
from kitaru_jev.transcript.source import Located, Source

rules.ROLES |= {"agent": "assistant"}
rules.SYSTEM_PROMPTS.register_path("system_prompt")
rules.NODE_SYSTEM_PROMPT.register_path("system_prompt")
rules.NODE_SPEAKER.register_path("role")

_TRUNCATION_SUFFIX = "[truncated]"
# The TypeScript adapters truncate a string to one of these lengths. The Claude adapter's limit exceeds the first.
_MAX_TEXT_LENGTHS = 4096, 1_048_576
_LANGGRAPH_TYPE_KEY = "__kitaru_langgraph_type__"


@rules.RUN_RESULTS.register_by_key("step_count")
def parse_typescript_summary(summary: dict[str, Any], source: Source) -> RunResult | None:
    if not summary.keys() >= {"finish_reason", "text"}:
        return None
    answer = Located(summary, source) / ("text" if summary.get("object") is None else "object")
    return RunResult(answer, {"finish_reason", "step_count", "text"})


@rules.MESSAGES.register_by_key("mastra_conversation_context")
def parse_mastra_memory(inputs: dict[str, Any], source: Source) -> list[Message] | None:
    recalled = Located(inputs, source) / "mastra_conversation_context" / "messages"
    if recalled.value:
        return parse_messages(*recalled)
    supplied = Located(inputs, source) / "supplied_messages"
    if isinstance(supplied.value, list):
        return parse_messages(*supplied)
    return rules.MESSAGES.apply({"role": "user", "content": supplied.value}, supplied.source.to_final())


@rules.TOOL_RESULTS.register_by_tag("schema", "kitaru.langgraph.tool_result.v1")
@rules.TOOL_RESULTS.register_by_tag("schema", "kitaru.claude_agent_sdk.tool_result.v1")
def unwrap_replayable_result(result: dict[str, Any], source: Source) -> ToolWrapper | None:
    payload = result.get("payload")
    if isinstance(payload, dict):
        payload = {key: value for key, value in payload.items() if key != _LANGGRAPH_TYPE_KEY}
    return ToolWrapper(payload, {"schema", "kind", "replayable", "payload"}, hidden_fields={"loss_reasons"})


@rules.TRUNCATION_MARKERS.register_by_key("__kitaru_capture__", "_kitaru_unsupported_type", "kitaru_recording")
def parse_dropped_value(marker: dict[str, Any], source: Source) -> TruncationMarker:
    return TruncationMarker(None, "a value was not recorded")


@rules.TRUNCATION_MARKERS.register_by_key("_kitaru_truncated", "truncated_items")
def parse_truncated_value(value: dict[str, Any], source: Source) -> TruncationMarker:
    fields = {key: item for key, item in value.items() if key not in ("_kitaru_truncated", "truncated_items")}
    return TruncationMarker(fields["value"] if fields.keys() == {"value"} else fields or None, "a value was cut short")


@rules.TRUNCATION_MARKERS.register_by_key("truncated", "unsupported_type")
def parse_claude_marker(value: dict[str, Any], source: Source) -> TruncationMarker | None:
    """Tools also return a `truncated` field, so only the adapter's exact formats match."""
    match value:
        case {"truncated": "max_depth"} | {"unsupported_type": str()} if len(value) == 1:
            return TruncationMarker(None, "a value was not recorded")
        case {"truncated": True, "value": str(text)} if len(value) == 2 and len(text) >= _MAX_TEXT_LENGTHS[0]:
            return TruncationMarker(text, "a value was cut short")
    return None


@rules.TRUNCATION_MARKERS.register_by_type(str)
def parse_typescript_marker(text: str, source: Source) -> TruncationMarker | None:
    if not text.endswith(_TRUNCATION_SUFFIX):
        return None
    retained = text.removesuffix(_TRUNCATION_SUFFIX)
    length = len(retained.encode("utf-16-le", "surrogatepass")) // 2  # JavaScript counts UTF-16 code units
    return TruncationMarker(retained, "a value was cut short") if length in _MAX_TEXT_LENGTHS else None


@rules.DROPPED_STEPS.register_by_key("dropped_nodes", "dropped_bytes", "recording_truncated", "recording_incomplete")
def detect_langgraph_overflow(metadata: dict[str, Any], source: Source) -> str | None:
    if metadata.get("dropped_nodes") or metadata.get("recording_incomplete"):
        return "steps were dropped"
    return "values were cut short" if metadata.get("dropped_bytes") or metadata.get("recording_truncated") else None


@rules.DROPPED_STEPS.register_by_key("omitted_new_items", "omitted_raw_responses")
def detect_openai_agents_overflow(attributes: dict[str, Any], source: Source) -> str | None:
    has_omissions = attributes.get("omitted_new_items") or attributes.get("omitted_raw_responses")
    return "steps were dropped" if has_omissions else None


@rules.DROPPED_STEPS.register_by_key("mastra_conversation_context")
def detect_incomplete_mastra_memory(inputs: dict[str, Any], source: Source) -> str | None:
    is_complete = (Located(inputs, source) / "mastra_conversation_context" / "complete").value is not False
    return None if is_complete else "earlier messages were not recorded"
