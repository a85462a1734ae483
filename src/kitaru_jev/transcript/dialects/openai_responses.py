"""OpenAI's Responses API, and the Agents SDK that is built on it."""

from typing import Any

from kitaru_jev.transcript.messages import CallPart, MediaPart, Message, Part, ReasoningPart, ResultPart
from kitaru_jev.transcript.parsing import rules
from kitaru_jev.transcript.parsing.fields import has_only_fields, parse_messages, register_text_part, wrap_in_message
from kitaru_jev.transcript.parsing.rules import RunResult
from kitaru_jev.transcript.source import Located, Source

rules.IGNORED_FIELDS |= {"status", "phase", "logprobs", "parsed", "providerData", "provider_data"}
rules.SETTING_FIELDS |= {"max_output_tokens", "reasoning", "include", "truncation"}
rules.TOKEN_COUNT_FIELDS |= {"input_tokens"}
rules.PROMPTS.register_path("input")
rules.SYSTEM_PROMPTS.register_path("instructions")
register_text_part("input_text", "output_text", key="text")
# The Agents SDK sends the model these texts for an exception or a denied call.
_ERROR_PREFIXES = "An error occurred while running the tool", "Tool execution was not approved."
rules.register_error_text(lambda text: text.startswith(_ERROR_PREFIXES))

# Each call type, with the key of its arguments.
_CALL_TYPES = {
    "function_call": "arguments",
    "custom_tool_call": "input",
    "computer_call": "action",
    "local_shell_call": "action",
    "shell_call": "action",
    "apply_patch_call": "operation",
    "tool_search_call": "arguments",
    "program": "code",
    "clock_call": "arguments",
    "video_metadata_call": "video_id",
    "video_read_call": "video_id",
}
# Calls that the provider executes, with the keys of their arguments and output.
_HOSTED_TYPES = {
    "web_search_call": ("action", "results"),
    "file_search_call": ("queries", "results"),
    "code_interpreter_call": ("code", "outputs"),
    "image_generation_call": ("revised_prompt", "result"),
    "mcp_call": ("arguments", "output"),
    "hosted_tool_call": ("arguments", "output"),
}
# Each output type, with the key of its result.
_OUTPUT_TYPES = {f"{call_type}_output": "output" for call_type in _CALL_TYPES if call_type != "tool_search_call"}
_OUTPUT_TYPES |= {"function_call_result": "output", "tool_search_output": "tools", "program_output": "result"}


def _get_call_id(item: dict[str, Any]) -> Any:
    return item.get("call_id") or item.get("callId") or item.get("id")  # the JavaScript SDKs write callId


@rules.PARTS.register_by_tag("type", "input_image", "input_file", "computer_screenshot")
def parse_media_part(part: dict[str, Any], source: Source) -> list[Part]:
    if part["type"] == "input_file":
        return [MediaPart("file", part.get("filename") or part.get("file_url"), source)]
    return [MediaPart("image", part.get("image_url"), source)]


@rules.PARTS.register_by_tag("type", *_CALL_TYPES)
def parse_call_item(item: dict[str, Any], source: Source) -> list[Part] | None:
    kind = item["type"]
    if len(item) == 1:  # Kitaru's adapter records only `type` here, and the call in a separate node
        return []
    is_function = "name" in item if kind == "function_call" else item.keys() >= {"id", "arguments"}
    if not (item.get("call_id") or item.get("callId") or is_function):
        return None
    arguments = item.get("actions") or item.get(_CALL_TYPES[kind])
    return [CallPart(_get_call_id(item), item.get("name") or kind.removesuffix("_call"), arguments, source)]


@rules.PARTS.register_by_tag("type", *_HOSTED_TYPES)
def parse_hosted_call(item: dict[str, Any], source: Source) -> list[Part] | None:
    if len(item) == 1:
        return []
    if "id" not in item and "status" not in item:
        return None
    arguments_key, output_key = _HOSTED_TYPES[item["type"]]
    name, status = item.get("name") or item["type"].removesuffix("_call"), item.get("status") or "completed"
    request_id = item.get("approval_request_id")
    call = CallPart(request_id or item.get("id"), name, item.get(arguments_key), source, is_resumed=bool(request_id))
    if item.get("error") or status in ("failed", "incomplete"):
        return [call, ResultPart(call.id, name, item.get("error") or item.get(output_key), source, failed=True)]
    result = ResultPart(call.id, name, item.get(output_key) or status, source)
    return [call, result] if status == "completed" else [call]


@rules.PARTS.register_by_tag("type", *_OUTPUT_TYPES)
def parse_call_output(item: dict[str, Any], source: Source) -> list[Part] | None:
    if (key := _OUTPUT_TYPES[item["type"]]) not in item and "call_id" not in item:
        return None
    failed = item.get("status") in ("failed", "incomplete")
    return [ResultPart(_get_call_id(item), item.get("name"), item.get(key), source / key, failed)]


@rules.PARTS.register_by_tag("type", "mcp_approval_request", "mcp_approval_response")
def parse_mcp_approval(item: dict[str, Any], source: Source) -> list[Part] | None:
    match item:
        case {"type": "mcp_approval_request", "name": name}:
            return [CallPart(item.get("id"), name, item.get("arguments"), source)]
        case {"approve": False, "approval_request_id": request_id}:
            return [ResultPart(request_id, None, item.get("reason") or "The call was denied.", source, failed=True)]
        case {"approve": True}:
            return []
    return None


@rules.PARTS.register_by_tag("type", "reasoning")
def parse_reasoning_part(item: dict[str, Any], source: Source) -> list[Part] | None:
    """Vercel, LangChain and OpenTelemetry use the same tag."""
    fields = "summary", "content", "rawContent", "encrypted_content", "text", "reasoning", "details", "signature"
    return [ReasoningPart(source)] if "id" in item or has_only_fields(item, *fields, "format", "data") else None


@rules.MESSAGES.register_by_tag("type", *_CALL_TYPES, *_HOSTED_TYPES, *_OUTPUT_TYPES)
@rules.MESSAGES.register_by_tag("type", "mcp_approval_request", "mcp_approval_response", "reasoning")
def wrap_item_without_role(item: dict[str, Any], source: Source) -> list[Message] | None:
    return wrap_in_message(rules.PARTS.apply(item, source), source)


@rules.MESSAGES.register_by_tag("type", "mcp_list_tools", "additional_tools", "item_reference")
@rules.MESSAGES.register_by_tag("type", "compaction", "compaction_trigger")
def skip_metadata_item(item: dict[str, Any], source: Source) -> list[Message] | None:
    return [] if has_only_fields(item, "server_label", "tools", "error", "encrypted_content", "created_by") else None


@rules.RESPONSES.register_by_tag("object", "response")
def parse_response(fields: dict[str, Any], source: Source) -> list[Message] | None:
    return parse_messages(fields["output"], source / "output") if isinstance(fields.get("output"), list) else None


@rules.RESPONSES.register_by_key("sequence_number")
def parse_stream_event(event: dict[str, Any], source: Source) -> list[Message] | None:
    """Parse only the final event of a stream, which contains the complete response."""
    match event:
        case {"type": "response.completed" | "response.incomplete" | "response.failed", "response": dict(response)}:
            return parse_messages(response.get("output"), source / "response" / "output")
        case {"type": str(), "response": {"object": "response"} | {"id": _}} | {"type": str(), "output_index": int()}:
            return []
    return None


@rules.RUN_RESULTS.register_by_key("raw_responses", "new_items")
def parse_run_result(result: dict[str, Any], source: Source) -> RunResult | None:
    fields = {"input", "new_items", "raw_responses", "last_agent", "_last_agent", "context_wrapper", "interruptions"}
    fields |= {"input_guardrail_results", "output_guardrail_results"}
    return RunResult(Located(result, source) / "final_output", fields) if "final_output" in result else None
