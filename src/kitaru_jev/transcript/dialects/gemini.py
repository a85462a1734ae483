"""Google's Gemini API (snake case in the Python SDK, camel case over HTTP), its Interactions API, and the ADK."""

from typing import Any

from kitaru_jev.transcript.messages import CallPart, MediaPart, Message, Part, ReasoningPart, ResultPart, Role, TextPart
from kitaru_jev.transcript.parsing import rules
from kitaru_jev.transcript.parsing.fields import (
    has_only_fields,
    parse_message,
    parse_messages,
    parse_parts,
    wrap_in_message,
)
from kitaru_jev.transcript.source import Located, Source, iter_objects

rules.ROLES |= {"model": "assistant"}
rules.IGNORED_FIELDS |= {"author"}
rules.SETTING_FIELDS |= {"config", "generation_config", "generationConfig", "safety_settings", "safetySettings"}
rules.SETTING_FIELDS |= {"run_config", "user_id", "session_id"}
rules.TOKEN_COUNT_FIELDS |= {"prompt_token_count", "promptTokenCount"}
rules.PROMPTS.register_path("contents")
for _key in ("system_instruction", "systemInstruction"):
    rules.SYSTEM_PROMPTS.register_path(_key)
    rules.SYSTEM_PROMPTS.register_path("config", _key)
rules.NODE_PROMPT.register_path("gcp.vertex.agent.llm_request")
rules.NODE_REPLY.register_path("gcp.vertex.agent.llm_response")
rules.NODE_INPUTS.register_path("gcp.vertex.agent.tool_call_args")
rules.NODE_OUTPUTS.register_path("gcp.vertex.agent.tool_response")

_TEXT_FIELDS = {"text", "thought", "thought_signature", "thoughtSignature", "part_metadata", "partMetadata"}
_STEP_ROLES: dict[str, Role] = {"user_input": "user", "system_input": "system", "model_output": "assistant"}
_HOSTED_TOOLS = ["google_search", "google_maps", "url_context", "code_execution", "file_search", "retrieval"]
_HOSTED_TOOLS += ["mcp_server_tool", "processing"]
_CALL_TYPES = [f"{tool}_call" for tool in _HOSTED_TOOLS]
_RESULT_TYPES = [f"{tool}_result" for tool in (*_HOSTED_TOOLS, "tool_search", "function")]


def _get_dict(part: dict[str, Any], snake_case_key: str, camel_case_key: str) -> dict[str, Any] | None:
    value = part.get(snake_case_key) or part.get(camel_case_key)
    return value if isinstance(value, dict) else None


@rules.PARTS.register_by_key("text", "thought_signature", "thoughtSignature")
def parse_text_part(part: dict[str, Any], source: Source) -> list[Part] | None:
    """Bedrock's text block has the same form."""
    if isinstance(part.get("metadata"), dict):  # Genkit stores the thought signature there
        part = {**part["metadata"], **part, "metadata": None}
    if any(value is not None for key, value in part.items() if key not in _TEXT_FIELDS):
        return None
    is_reasoning = part.get("thought") is True or part.get("text") is None
    return [ReasoningPart(source) if is_reasoning else TextPart(part["text"], source / "text")]


@rules.PARTS.register_by_key("parts")
def parse_content_without_role(content: dict[str, Any], source: Source) -> list[Part] | None:
    """A single-turn request may omit `role`."""
    if any(value is not None for key, value in content.items() if key != "parts"):
        return None
    parts = [rules.PARTS.apply(*part) for part in iter_objects(content["parts"], source / "parts")]
    return parse_parts(content["parts"], source / "parts") if parts and all(parts) else None


@rules.PARTS.register_by_key("function_call", "functionCall", "tool_call", "toolCall")
def parse_function_call(part: dict[str, Any], source: Source) -> list[Part] | None:
    call = _get_dict(part, "function_call", "functionCall") or _get_dict(part, "tool_call", "toolCall") or {}
    name = call.get("name") or call.get("tool_type") or call.get("toolType")
    return [CallPart(call.get("id"), name, call.get("args"), source)] if name else None


@rules.PARTS.register_by_key("function_response", "functionResponse", "tool_response", "toolResponse")
def parse_function_response(part: dict[str, Any], source: Source) -> list[Part] | None:
    result = _get_dict(part, "function_response", "functionResponse")
    result = result or _get_dict(part, "tool_response", "toolResponse")
    if result is None or result.keys().isdisjoint(("name", "response")):
        return None
    response = result.get("response")
    failed = isinstance(response, dict) and bool(response.get("error"))  # the API reserves this key
    return [ResultPart(result.get("id"), result.get("name"), response, source, failed)]


@rules.PARTS.register_by_key("executable_code", "executableCode", "code_execution_result", "codeExecutionResult")
def parse_code_execution(part: dict[str, Any], source: Source) -> list[Part] | None:
    if code := _get_dict(part, "executable_code", "executableCode"):
        return [CallPart(code.get("id"), "code_execution", code.get("code"), source)]
    if result := _get_dict(part, "code_execution_result", "codeExecutionResult"):
        failed = result.get("outcome") in ("OUTCOME_FAILED", "OUTCOME_DEADLINE_EXCEEDED")
        return [ResultPart(result.get("id"), "code_execution", result.get("output"), source, failed)]
    return None


@rules.PARTS.register_by_key("inline_data", "inlineData", "file_data", "fileData")
def parse_media_part(part: dict[str, Any], source: Source) -> list[Part] | None:
    data = _get_dict(part, "inline_data", "inlineData") or _get_dict(part, "file_data", "fileData")
    if data is None or data.keys().isdisjoint(("mime_type", "mimeType", "file_uri", "fileUri")):
        return None
    kind = str(data.get("mime_type") or data.get("mimeType")).partition("/")[0]
    uri = data.get("file_uri") or data.get("fileUri")
    return [MediaPart.from_modality(kind, uri, source)]


@rules.RESPONSES.register_by_key("candidates")
def parse_response(fields: dict[str, Any], source: Source) -> list[Message] | None:
    """A stream is a list of responses, so each is parsed as a chunk."""
    match fields["candidates"]:
        case [{"content": {"parts": _} | {"role": "model"} as content}, *_]:
            return [parse_message("assistant", content, source / "candidates" / 0 / "content", is_chunk=True)]
        case [{"finish_reason": _} | {"finishReason": _}, *_]:
            return []
    return None


@rules.RESPONSES.register_by_key("invocation_id", "invocationId", "usage_metadata", "usageMetadata", "finish_reason")
def parse_adk_event(event: dict[str, Any], source: Source) -> list[Message] | None:
    match event:
        case {"content": {"role": "model" | "user", "parts": list()}, "partial": True}:  # the full event follows
            return []
        case {"content": {"role": "model" | "user", "parts": list()} as content}:
            return rules.MESSAGES.apply(content | {"author": event.get("author")}, source / "content")
    return None


@rules.RESPONSES.register_by_tag("object", "interaction")
def parse_interaction(fields: dict[str, Any], source: Source) -> list[Message] | None:
    if isinstance(fields.get("steps"), list):
        return parse_messages(fields["steps"], source / "steps")
    return [Message("assistant", parse_parts(*Located(fields, source) / "outputs"), source)]


@rules.MESSAGES.register_by_tag("type", *_STEP_ROLES)
def parse_message_step(step: dict[str, Any], source: Source) -> list[Message] | None:
    return [parse_message(_STEP_ROLES[step["type"]], step, source)] if "content" in step else None


@rules.MESSAGES.register_by_tag("type", "thought", *_CALL_TYPES, *_RESULT_TYPES)
def wrap_internal_step(step: dict[str, Any], source: Source) -> list[Message] | None:
    return wrap_in_message(rules.PARTS.apply(step, source), source)


@rules.PARTS.register_by_tag("type", "thought", *_CALL_TYPES, *_RESULT_TYPES)
def parse_internal_step(step: dict[str, Any], source: Source) -> list[Part] | None:
    match step:
        case {"type": "thought"} if has_only_fields(step, "signature", "summary"):
            return [ReasoningPart(source)]
        case {"call_id": call_id} if step["type"] in _RESULT_TYPES:
            return [ResultPart(call_id, step.get("name"), step.get("result"), source, step.get("is_error") is True)]
        case {"id": call_id} if step["type"] in _CALL_TYPES and "status" not in step:  # OpenAI's calls have a status
            name = step.get("name") or step["type"].removesuffix("_call")
            return [CallPart(call_id, name, step.get("arguments"), source)]
    return None
