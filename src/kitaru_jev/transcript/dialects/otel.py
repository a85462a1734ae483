"""OpenTelemetry's conventions for model calls: GenAI, OpenLLMetry and OpenInference."""

from typing import Any

from kitaru.api_models.v1.session_node import NodeType

from kitaru_jev.transcript.messages import CallPart, MediaPart, Message, Part, ReasoningPart, ResultPart
from kitaru_jev.transcript.parsing import rules
from kitaru_jev.transcript.parsing.fields import register_text_part
from kitaru_jev.transcript.parsing.rules import ToolWrapper
from kitaru_jev.transcript.source import Located, Source, decode_json, iter_objects

# The GenAI conventions: messages, the older events, and OpenLLMetry's indexed attributes.
rules.IGNORED_FIELDS |= {"event.name", "gen_ai.system", "gen_ai.message.index"}
rules.NODE_PROMPT.register_path("gen_ai.input.messages")
rules.NODE_REPLY.register_path("gen_ai.output.messages")
rules.NODE_SYSTEM_PROMPT.register_path("gen_ai.system_instructions")
rules.NODE_AGENT.register_path("gen_ai.agent.name")
rules.NODE_TOOL.register_path("gen_ai.tool.name")
rules.NODE_CALL_ID.register_path("gen_ai.tool.call.id")
rules.NODE_INPUTS.register_path("gen_ai.tool.call.arguments")
rules.NODE_OUTPUTS.register_path("gen_ai.tool.call.result")
register_text_part("text", key="content")

_EVENT_ROLES = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}
# The attributes in which importers store a span's events.
_EVENT_LIST_KEYS = "events", "mlflow.events", "phoenix.events", "logfire.events", "logfire.otel_events"


@rules.PARTS.register_by_tag("type", "tool_call", "server_tool_call")
def parse_tool_call_part(part: dict[str, Any], source: Source) -> list[Part] | None:
    arguments = part.get("arguments", part.get("server_tool_call"))
    return [CallPart(part.get("id"), part["name"], arguments, source)] if "name" in part else None


@rules.PARTS.register_by_tag("type", "tool_call_response", "server_tool_call_response")
def parse_tool_response_part(part: dict[str, Any], source: Source) -> list[Part]:
    key = next((key for key in ("result", "server_tool_call_response") if key in part), "response")
    return [ResultPart(part.get("id"), part.get("name"), part.get(key), source / key)]


@rules.PARTS.register_by_tag("type", "blob", "uri", "file", "binary")
@rules.PARTS.register_by_tag("type", "image-url", "audio-url", "video-url", "document-url")
def parse_media_part(part: dict[str, Any], source: Source) -> list[Part] | None:
    if part["type"] == "file" and "modality" not in part:
        return None
    if part["type"] in ("blob", "uri", "binary") and part.keys().isdisjoint(("modality", "mime_type", "media_type")):
        return None
    kind = part.get("modality") or part["type"].removesuffix("-url")
    return [MediaPart.from_modality(kind, part.get("uri") or part.get("url"), source)]


@rules.PARTS.register_by_tag("type", "Microsoft.Extensions.AI.TextReasoningContent")
def parse_dotnet_reasoning(part: dict[str, Any], source: Source) -> list[Part]:
    return [ReasoningPart(source)]


@rules.MESSAGES.register_by_tag("event.name", *_EVENT_ROLES)
def parse_event_without_role(event: dict[str, Any], source: Source) -> list[Message] | None:
    role = _EVENT_ROLES[event["event.name"]]
    return None if "role" in event else rules.MESSAGES.apply(event | {"role": role}, source)


def _list_events(attributes: dict[str, Any], source: Source) -> list[tuple[Any, dict[str, Any]]]:
    """Return each event's name and body. The body is its `attributes`, or else the event itself."""
    events = (event for key in _EVENT_LIST_KEYS for event, _ in iter_objects(decode_json(attributes.get(key)), source))
    bodies = ((event.get("name") or event.get("event.name"), event.get("attributes", event)) for event in events)
    return [(str(name), body) for name, body in bodies if isinstance(body, dict)]


def _convert_event(role: str, body: dict[str, Any], key: str) -> dict[str, Any]:
    # Strands serializes its list of blocks as JSON. Any other JSON text is the literal content.
    content = decode_json(body.get(key))
    if isinstance(content, dict) and "role" in content:
        return content
    fields = {name: body[name] for name in ("id", "tool_calls") if name in body}
    return fields | {"role": role, "content": content if isinstance(content, list) else body.get(key)}


@rules.NODE_PROMPT.register_by_key(*_EVENT_LIST_KEYS)
def find_prompt_events(attributes: dict[str, Any], source: Source) -> Located | None:
    events = [(_EVENT_ROLES[name], body) for name, body in _list_events(attributes, source) if name in _EVENT_ROLES]
    messages = [_convert_event(role, body, "content") for role, body in events]
    return Located(messages, source.to_final()) if messages else None


@rules.NODE_REPLY.register_by_key(*_EVENT_LIST_KEYS)
def find_choice_event(attributes: dict[str, Any], source: Source) -> Located | None:
    choices = [body for name, body in _list_events(attributes, source) if name == "gen_ai.choice"]
    return Located(_convert_event("assistant", choices[0], "message"), source.to_final()) if choices else None


def _register_indexed_attributes(registry: rules.PathRegistry, prefix: str, *first_keys: str) -> None:
    """Register a list that is flattened into attributes such as `gen_ai.prompt.0.role`, where `prefix` names it."""

    @registry.register_by_key(*(f"{prefix}.0.{key}" for key in first_keys))
    def collect_attributes(attributes: dict[str, Any], source: Source) -> Located:
        return Located(_nest_keys(attributes, f"{prefix}."), source.to_final())


def _nest_keys(attributes: dict[str, Any], prefix: str) -> Any:
    """Nest the `attributes` whose key starts with `prefix`: `a.0.b` becomes `{"a": [{"b": ...}]}`."""
    root = _UnflattenedDict()
    for key in sorted(attributes):
        if key.startswith(prefix):
            *path, leaf_key = key[len(prefix) :].split(".")
            container = root
            for segment in path:
                if not isinstance(container.get(segment), _UnflattenedDict):
                    container[segment] = _UnflattenedDict()
                container = container[segment]
            container[leaf_key] = attributes[key]
    return _convert_index_keys(root)


class _UnflattenedDict(dict[str, Any]):
    """A dict built from dotted keys, as opposed to one that was recorded as a value."""


def _convert_index_keys(value: Any) -> Any:
    if not isinstance(value, _UnflattenedDict):
        return value
    if value and all(key.isdecimal() for key in value):
        return [_convert_index_keys(value[key]) for key in sorted(value, key=lambda key: (len(key), key))]
    return {key: _convert_index_keys(item) for key, item in value.items()}


_register_indexed_attributes(rules.NODE_PROMPT, "gen_ai.prompt", "role")
_register_indexed_attributes(rules.NODE_REPLY, "gen_ai.completion", "role")


@rules.NODE_TYPE.register_by_tag("gen_ai.operation.name", "chat", "text_completion", "generate_content")
def detect_model_call(attributes: dict[str, Any], source: Source) -> NodeType:
    return NodeType.LLM_CALL


@rules.TOOL_NAMES.register_by_type(str)
def parse_tool_name(name: str, source: Source) -> str | None:
    return name.removeprefix("execute_tool ") if name.startswith("execute_tool ") else None


def _parse_single_part(messages: list[Any], source: Source) -> Part | None:
    """Strands records a tool's arguments, and its result, as a message with one part."""
    match messages:
        case [{"role": "tool", "parts": [dict(part)]}]:
            return next(iter(rules.PARTS.apply(part, source / 0 / "parts" / 0) or ()), None)
    return None


@rules.TOOL_ARGUMENTS.register_by_type(list)
def unwrap_arguments_message(messages: list[Any], source: Source) -> Located | None:
    part = _parse_single_part(messages, source)
    return Located(part.arguments, part.source) if isinstance(part, CallPart) else None


@rules.TOOL_RESULTS.register_by_type(list)
def unwrap_result_message(messages: list[Any], source: Source) -> ToolWrapper | None:
    return ToolWrapper(result.value) if isinstance(result := _parse_single_part(messages, source), ResultPart) else None


# OpenInference, which Phoenix records: messages flattened into dotted keys.
_register_indexed_attributes(rules.NODE_PROMPT, "llm.input_messages", "message.role")
_register_indexed_attributes(rules.NODE_REPLY, "llm.output_messages", "message.role")
rules.NODE_INPUTS.register_path("input.value")
rules.NODE_OUTPUTS.register_path("output.value")
rules.NODE_TOOL.register_path("tool.name")
rules.NODE_CALL_ID.register_path("tool.id")

_CONVERTED_FIELDS = {"contents", "function_call_name", "function_call_arguments_json"}


@rules.NODE_TYPE.register_by_tag("openinference.span.kind", "LLM", "TOOL")
def parse_span_kind(attributes: dict[str, Any], source: Source) -> NodeType:
    return NodeType.LLM_CALL if attributes["openinference.span.kind"] == "LLM" else NodeType.TOOL_CALL


@rules.MESSAGES.register_by_key("message.role", "message")
def parse_flattened_message(item: dict[str, Any], source: Source) -> list[Message] | None:
    fields = _nest_keys(item, "message.") if "message.role" in item else item["message"] if len(item) == 1 else None
    if not isinstance(fields, dict) or "role" not in fields:
        return None
    chat = {key: value for key, value in fields.items() if key not in _CONVERTED_FIELDS}
    chat |= {"parts": _unwrap_items(fields.get("contents")), "tool_calls": _unwrap_items(fields.get("tool_calls"))}
    if "function_call_name" in fields:
        arguments = fields.get("function_call_arguments_json")
        chat["function_call"] = {"name": fields["function_call_name"], "arguments": arguments}
    return rules.MESSAGES.apply(chat, source.to_final())


def _unwrap_items(items: Any) -> Any:
    """Each list item is nested under a key that names its type."""
    return [_unwrap_item(item) for item in items] if isinstance(items, list) else items


def _unwrap_item(item: Any) -> Any:
    match item:
        case {"tool_call": dict(call)}:
            return call | {"type": "function"}
        case {"message_content": content}:
            return content
    return item
