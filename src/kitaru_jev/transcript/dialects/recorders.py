"""Wrappers and attributes that Braintrust, Langfuse, LangSmith and Logfire add to the formats that they record."""

from typing import Any

from kitaru_jev.transcript.messages import Message
from kitaru_jev.transcript.parsing import rules
from kitaru_jev.transcript.parsing.fields import wrap_in_message
from kitaru_jev.transcript.source import Located, Source, decode_json

rules.NODE_PROMPT.register_path("request_data")
rules.NODE_REPLY.register_path("response")
rules.NODE_REPLY.register_path("response_data")
rules.register_wrapper_key("output")  # LangSmith wraps each return value that is not an object


@rules.MESSAGES.register_by_tag("role", "tool")
def skip_tool_definition(fields: dict[str, Any], source: Source) -> list[Message] | None:
    """Langfuse records the available tool definitions as messages with role `tool`."""
    match fields:
        case {"content": {"function": {"arguments": _}}}:
            return None
        case {"content": {"function": {"name": _}} | {"name": _, "input_schema": _} | {"name": _, "parameters": _}}:
            return [] if len(fields) == 2 else None
    return None


@rules.MESSAGES.register_by_tag("role", "assistant", "tool")
def parse_calls_in_content(fields: dict[str, Any], source: Source) -> list[Message] | None:
    """Some exporters write OpenAI's `tool_calls` into the content, as JSON text."""
    content = fields.get("content")
    if "tool_call_id" in fields or not isinstance(content, str) or not content.startswith('[{"'):
        return None
    match decode_json(content):
        case [{"id": _, "type": "function", "function": {"name": _, "arguments": _}}, *_] as calls:
            return wrap_in_message(rules.MESSAGE_FIELDS["tool_calls"](calls, (source / "content").to_final()), source)
    return None


@rules.TOOL_ARGUMENTS.register_by_key("kwargs")
def unwrap_keyword_arguments(call: dict[str, Any], source: Source) -> Located | None:
    """Unwrap the `kwargs` of a traced function. smolagents adds the flag `sanitize_inputs_outputs`."""
    is_by_keyword = not call.get("args") and call.keys() <= {"args", "kwargs", "sanitize_inputs_outputs"}
    return Located(call, source) / "kwargs" if is_by_keyword and isinstance(call["kwargs"], dict) else None


@rules.TOOL_NAMES.register_by_type(str)
def parse_braintrust_tool_name(name: str, source: Source) -> str | None:
    return name.removeprefix("tool:").strip() if name.startswith("tool:") else None


@rules.NODE_TOOL.register_by_tag("node.name", "Function: {name}")
def find_logfire_function_name(attributes: dict[str, Any], source: Source) -> Located | None:
    """Logfire names the span of an Agents SDK function with the unformatted template."""
    return Located(attributes, source) / "name" if "name" in attributes else None
