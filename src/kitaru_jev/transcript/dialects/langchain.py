"""LangChain and LangGraph, in their serialized forms and as LangSmith stores them."""

from typing import Any

from kitaru_jev.text import is_blank
from kitaru_jev.transcript.dialects.chat import parse_tool_message
from kitaru_jev.transcript.messages import CallPart, MediaPart, Message, Part, ResultPart, Role, TextPart
from kitaru_jev.transcript.parsing import rules
from kitaru_jev.transcript.parsing.fields import create_message, has_body, has_only_fields, parse_message, parse_parts
from kitaru_jev.transcript.parsing.rules import RunResult, ToolWrapper
from kitaru_jev.transcript.source import Located, Source, iter_objects

rules.ROLES |= {"human": "user", "ai": "assistant"}
rules.IGNORED_FIELDS |= {"response_metadata", "usage_metadata", "example", "chunk_position", "extras"}
rules.STATE_FIELDS |= {"__interrupt__", "_privateState", "is_last_step", "remaining_steps", "thread_id"}
# LangGraph's ToolNode sends the model these texts instead of raising an exception.
rules.register_error_text(lambda text: text.startswith("Error invoking tool") or text.endswith(_RETRY_SUFFIX))

_ROLES: dict[str, Role] = {"System": "system", "Human": "user", "AI": "assistant", "Tool": "tool", "Function": "tool"}
_TYPE_ROLES = {
    tag: role for name, role in _ROLES.items() for tag in (name.lower(), f"{name}Message", f"{name}MessageChunk")
}
_RETRY_SUFFIX = "\n Please fix your mistakes."
_TOOL_MESSAGE_FIELDS = {"type", "role", "content", "tool_call_id", "name", "id", "status", "response_metadata"}
_MEDIA_FIELDS = "data", "filename", "title", "context", "resolution", "processing", "channels", "sample_rate"


def _parse_additional_kwargs(kwargs: Any, source: Source) -> list[Part]:
    """Parse provider-specific fields, except `function_call`: for Gemini it duplicates `tool_calls` without the id."""
    keys = ("refusal", "tool_calls", "audio") if isinstance(kwargs, dict) else ()
    return [part for key in keys if kwargs.get(key) for part in rules.MESSAGE_FIELDS[key](kwargs[key], source / key)]


def _parse_invalid_calls(calls: Any, source: Source) -> list[Part]:
    return [part for call in iter_objects(calls, source) for part in _parse_invalid_call(*call)]


def _parse_invalid_call(call: dict[str, Any], source: Source) -> list[Part]:
    name, reason = call.get("name") or "unknown", call.get("error") or "The arguments could not be parsed."
    result = ResultPart(call.get("id"), name, reason, source, failed=True)
    return [CallPart(call.get("id"), name, call.get("args"), source), result]


def _parse_call_chunks(chunks: Any, source: Source) -> list[Part]:
    return [
        CallPart(chunk.get("id"), chunk.get("name"), chunk.get("args"), chunk_source, chunk.get("index"))
        for chunk, chunk_source in iter_objects(chunks, source)
    ]


rules.MESSAGE_FIELDS |= {
    "additional_kwargs": _parse_additional_kwargs,
    "invalid_tool_calls": _parse_invalid_calls,
    "tool_call_chunks": _parse_call_chunks,
}


@rules.MESSAGES.register_by_tag("type", *_TYPE_ROLES)
def parse_dumped_message(fields: dict[str, Any], source: Source) -> list[Message] | None:
    if fields.keys() == {"type", "data"} and isinstance(fields["data"], dict):  # messages_to_dict
        return _parse_message_fields(fields["type"], fields["data"], source / "data")
    return _parse_message_fields(fields["type"], fields, source)


@rules.MESSAGES.register_by_tag("type", "constructor")
def parse_constructor_message(fields: dict[str, Any], source: Source) -> list[Message] | None:
    match fields:
        case {"id": [*_, str(name)], "kwargs": dict(kwargs)} if name in _TYPE_ROLES:
            return _parse_message_fields(name, kwargs, source / "kwargs")
        case {"id": [*_, "ChatMessage"], "kwargs": kwargs}:
            return rules.MESSAGES.apply(kwargs, source / "kwargs")
    return None


def _parse_message_fields(tag: str, fields: dict[str, Any], source: Source) -> list[Message] | None:
    if not has_body(fields) or "text" in fields:
        return None
    if _TYPE_ROLES[tag] == "tool":
        return [parse_tool_message(fields, source)]
    function_call = (Located(fields, source) / "additional_kwargs" / "function_call").value
    if fields.get("tool_call_chunks"):  # the other fields are inferred from partial arguments
        fields = fields | {"tool_calls": None, "invalid_tool_calls": None, "additional_kwargs": None}
    elif not fields.get("tool_calls") and function_call:
        fields, source = fields | {"function_call": function_call}, source.to_final()
    return [parse_message(_TYPE_ROLES[tag], fields, source, is_chunk=tag == "AIMessageChunk")]


@rules.MESSAGES.register_by_type(list)
def parse_message_tuple(item: list[Any], source: Source) -> list[Message] | None:
    """Parse a (role, content) tuple, or the (message, metadata) tuple of a LangGraph stream."""
    match item:
        case ["system" | "user" | "human" | "assistant" | "ai" as role, str() | list() as content]:
            return [create_message(rules.ROLES[role], parse_parts(content, source / 1), source)]
        case [dict(streamed), {"langgraph_node": _}]:
            return rules.MESSAGES.apply(streamed, source / 0)
    return None


@rules.PARTS.register_by_tag("type", "tool_call", "tool_call_chunk", "invalid_tool_call")
@rules.PARTS.register_by_tag("type", "server_tool_call", "server_tool_call_chunk")
def parse_tool_call_part(block: dict[str, Any], source: Source) -> list[Part] | None:
    if block["type"] == "invalid_tool_call":
        return _parse_invalid_call(block, source)
    if "args" not in block:
        return None
    return [CallPart(block.get("id"), block.get("name"), block["args"], source, block.get("index"))]


@rules.PARTS.register_by_tag("type", "server_tool_result")
def parse_server_tool_result(block: dict[str, Any], source: Source) -> list[Part]:
    return [ResultPart(block.get("tool_call_id"), None, block.get("output"), source, block.get("status") == "error")]


@rules.PARTS.register_by_tag("type", "image", "video", "audio", "file", "text-plain", "document")
def parse_media_part(block: dict[str, Any], source: Source) -> list[Part] | None:
    """Gemini's Interactions API has the same blocks, with `uri` and `data`."""
    if block.get("text"):
        return [TextPart(block, source)]
    fields = "mime_type", "base64", "file_id", "source_type", "url", "uri"
    if block.keys().isdisjoint(fields) or not has_only_fields(block, *fields, *_MEDIA_FIELDS):
        return None
    return [MediaPart(block["type"].replace("text-plain", "file"), block.get("url") or block.get("uri"), source)]


@rules.PARTS.register_by_tag("type", "non_standard")
def parse_non_standard_part(block: dict[str, Any], source: Source) -> list[Part] | None:
    return rules.PARTS.apply(block.get("value"), source / "value")


@rules.RESPONSES.register_by_key("generations")
def parse_llm_result(result: dict[str, Any], source: Source) -> list[Message] | None:
    match result["generations"]:
        case [[dict(generation), *_], *_]:
            source = source / "generations" / 0 / 0
        case [dict(generation), *_]:
            source = source / "generations" / 0
        case _:
            return None
    if "message" in generation:
        return rules.MESSAGES.apply(generation["message"], source / "message")
    is_text = generation.get("type") in ("Generation", "GenerationChunk") or "llm_output" in result
    text = Located(generation, source) / "text"
    return [create_message("assistant", parse_parts(*text), source)] if is_text else None


@rules.RUN_RESULTS.register_by_key("intermediate_steps", "chat_history")
def parse_agent_executor_result(result: dict[str, Any], source: Source) -> RunResult | None:
    if "output" not in result:
        return None
    history = []
    for index, step in enumerate(steps) if isinstance(steps := result.get("intermediate_steps"), list) else ():
        match step:
            case [{"kwargs": {"tool": _} as action} | ({"tool": _} as action), observation]:
                step_source = source / "intermediate_steps" / index
                call = CallPart(action.get("tool_call_id"), action["tool"], action.get("tool_input"), step_source / 0)
                call_result = ResultPart(call.id, call.name, observation, step_source / 1)
                history.append(Message("assistant", [call, call_result], step_source))
    return RunResult(Located(result, source) / "output", {"input", "intermediate_steps", "chat_history"}, history)


@rules.RUN_RESULTS.register_by_type(list)
def parse_state_stream(states: list[Any], source: Source) -> RunResult | None:
    """LangGraph's `values` stream repeats the full state after each step."""
    match states:
        case [{"messages": [first, *_]}, *_, {"messages": [repeated, *_]}] if first == repeated:
            return RunResult(Located(states[-1], source / (len(states) - 1)), ())
    return None


@rules.TOOL_ARGUMENTS.register_by_tag("type", "tool_call")
def unwrap_tool_call(call: dict[str, Any], source: Source) -> Located | None:
    return Located(call, source) / "args" if call.keys() == {"type", "name", "id", "args"} else None


@rules.TOOL_RESULTS.register_by_key("tool_call_id")
def unwrap_tool_message(result: dict[str, Any], source: Source) -> ToolWrapper | None:
    if "content" not in result:
        return None
    failed = result.get("status") == "error"
    return ToolWrapper(result["content"], _TOOL_MESSAGE_FIELDS, failed, result.get("name"), hidden_fields={"artifact"})


@rules.TOOL_RESULTS.register_by_tag("type", "constructor", "tool")
def unwrap_serialized_tool_message(result: dict[str, Any], source: Source) -> ToolWrapper | None:
    inner = result.get("kwargs") or result.get("data")
    is_message = isinstance(inner, dict) and not is_blank(inner.get("tool_call_id"))
    return ToolWrapper(inner, {"lc", "type", "id", "kwargs", "data"}) if is_message else None
