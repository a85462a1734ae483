"""OpenAI's Chat Completions, and compatible servers: Mistral, Ollama, OpenRouter, DeepSeek."""

from typing import Any

from kitaru_jev.transcript.messages import CallPart, MediaPart, Message, Part, ReasoningPart, TextPart, UnknownPart
from kitaru_jev.transcript.parsing import rules
from kitaru_jev.transcript.parsing.fields import has_only_fields, parse_message, parse_parts, register_text_part
from kitaru_jev.transcript.source import Located, Source

rules.ROLES |= {"developer": "system", "function": "tool"}
rules.IGNORED_FIELDS |= {"tool_call_id", "annotations", "finish_reason", "prefix"}
rules.SETTING_FIELDS |= {"max_completion_tokens", "tool_choice", "parallel_tool_calls", "response_format", "n", "store"}
rules.SETTING_FIELDS |= {"frequency_penalty", "presence_penalty", "logprobs", "reasoning_effort"}
rules.SETTING_FIELDS |= {"stream_options", "extra_headers"}
rules.TOKEN_COUNT_FIELDS |= {"prompt_tokens", "total_tokens"}
register_text_part("refusal", key="refusal")


def _parse_tool_calls(calls: Any, source: Source) -> list[Part]:
    if not isinstance(calls, list):
        return [UnknownPart(calls, source)]
    return [part for index, call in enumerate(calls) for part in _parse_tool_call(call, source / index)]


def _parse_tool_call(call: Any, source: Source) -> list[Part]:
    match call:
        case {"function": dict(function)}:
            name, arguments = function.get("name"), function.get("arguments")
            return [CallPart(call.get("id"), name, arguments, source, call.get("index"))]
        case {"custom": {"name": name} as custom}:
            return [CallPart(call.get("id"), name, custom.get("input"), source)]
        # Recorders also store other dialects' calls in this list, often without a `type`.
        case {"name": name, "args": arguments} | {"name": name, "arguments": arguments}:
            return [CallPart(call.get("id"), name, arguments, source)]
    return parse_parts([call], source.to_final())


def _parse_audio(audio: Any, source: Source) -> list[Part]:
    transcript = Located(audio, source) / "transcript"
    return [TextPart(*transcript) if transcript.value else MediaPart("audio", None, source)]


rules.MESSAGE_FIELDS |= {
    "tool_calls": _parse_tool_calls,
    "function_call": lambda call, source: _parse_tool_call({"function": call}, source),
    "refusal": parse_parts,
    "audio": _parse_audio,
}
for _field in ("reasoning", "reasoning_content", "reasoning_details", "thinking"):
    rules.MESSAGE_FIELDS[_field] = lambda _, source: [ReasoningPart(source)]


@rules.PARTS.register_by_tag("type", "function")
def parse_function_part(call: dict[str, Any], source: Source) -> list[Part] | None:
    match call:
        case {"function": {"name": _} as function} if "parameters" not in function:
            return _parse_tool_call(call, source)
    return None


@rules.PARTS.register_by_tag("type", "image_url", "input_audio", "file")
def parse_media_part(part: dict[str, Any], source: Source) -> list[Part] | None:
    match part:
        case {"image_url": {"url": url} | url}:
            return [MediaPart("image", url, source)]
        case {"input_audio": _}:
            return [MediaPart("audio", None, source)]
        case {"file": dict(file)} if has_only_fields(file, "file_data", "file_id", "filename", "format"):
            return [MediaPart("file", file.get("filename"), source)]
    return None


@rules.RESPONSES.register_by_key("choices")
def parse_completion(response: dict[str, Any], source: Source) -> list[Message] | None:
    match response["choices"]:
        case [{"delta": dict(), "index": int(index)}] if index:  # a chunk of an unused choice
            return []
        case [dict(first), *_]:
            return _parse_choice(first, source / "choices" / 0)
        # The last chunk contains only token usage, and Azure's first chunk only content filter results.
        case [] if response.get("object") == "chat.completion.chunk" or "prompt_filter_results" in response:
            return []
    return None


@rules.RESPONSES.register_by_key("index")
def parse_standalone_choice(response: dict[str, Any], source: Source) -> list[Message] | None:
    """Parse a choice that was recorded without its completion. Only the choice with `index` 0 is the reply."""
    if "message" not in response and "delta" not in response:
        return None
    messages = _parse_choice(response, source)
    return [] if messages and response["index"] else messages


def _parse_choice(choice: dict[str, Any], source: Source) -> list[Message] | None:
    match choice:
        case {"message": {"role": str()} as message}:
            return rules.MESSAGES.apply(message, source / "message")
        case {"delta": dict(delta)} if "type" not in choice:
            return [parse_message("assistant", delta, source / "delta", is_chunk=True)]
        case {"text": str(text), "finish_reason": _}:
            return [parse_message("assistant", {"text": text}, source)]
    return None


@rules.RESPONSES.register_by_key("done")
def parse_ollama_response(response: dict[str, Any], source: Source) -> list[Message] | None:
    match response:
        case {"model": str(), "message": {"role": "assistant"} as message}:
            return [parse_message("assistant", message, source / "message", is_chunk=True)]
    return None
