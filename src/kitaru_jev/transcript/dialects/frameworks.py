"""Agent frameworks that add only a few rules to the provider formats: Agno, CrewAI, DSPy, pi and LlamaIndex."""

from itertools import count, takewhile
from typing import Any

from kitaru_jev.transcript.messages import CallPart, MediaPart, Message, Part, ReasoningPart, ResultPart
from kitaru_jev.transcript.parsing import rules
from kitaru_jev.transcript.parsing.fields import parse_messages, parse_parts, parse_text_field
from kitaru_jev.transcript.parsing.rules import RunResult, ToolWrapper
from kitaru_jev.transcript.source import Located, Source, find_lost_text

# Agno's run outputs and tool results.
rules.IGNORED_FIELDS |= {"metrics", "created_at", "from_history", "add_to_agent_memory", "temporary"}
rules.IGNORED_FIELDS |= {"tool_name", "tool_args", "tool_call_error", "stop_after_tool_call"}

_RUN_FIELDS = {"content", "content_type", "event", "status", "input", "messages", "metrics", "tools", "session_state"}
_RUN_FIELDS |= {"run_id", "agent_id", "agent_name", "team_id", "session_id", "user_id", "created_at", "model"}
_RUN_FIELDS |= {"model_provider", "model_provider_data", "reasoning_content", "formatted_tool_calls", "events"}


@rules.RUN_RESULTS.register_by_key("content_type", "session_state", "run_id")
def parse_agno_run_output(output: dict[str, Any], source: Source) -> RunResult | None:
    if "content" not in output or output.keys().isdisjoint(("messages", "metrics")):
        return None
    payload = Located(output, source)
    answer, history = payload / "content", parse_messages(*payload / "messages")
    has_failed = output.get("status") in ("ERROR", "CANCELLED")  # `content` is then the error
    return RunResult(answer._replace(value=None) if has_failed else answer, _RUN_FIELDS, history)


@rules.TOOL_RESULTS.register_by_tag("status", "failure")
def unwrap_failed_execution(result: dict[str, Any], source: Source) -> ToolWrapper | None:
    return ToolWrapper(result["error"], {"status", "error"}, failed=True) if result.get("error") else None


# CrewAI's crew and task outputs.
rules.IGNORED_FIELDS |= {"cache_breakpoint"}
rules.register_error_text(lambda text: text.lstrip().startswith("I encountered an error while trying to use the tool"))

_OUTPUT_FIELDS = {"raw", "pydantic", "json_dict", "tasks_output", "token_usage", "usage_metrics", "agent_role"}
_OUTPUT_FIELDS |= {"messages", "description", "name", "expected_output", "summary", "agent", "output_format"}


@rules.RUN_RESULTS.register_by_key("tasks_output", "output_format", "agent_role")
def parse_crew_output(fields: dict[str, Any], source: Source) -> RunResult | None:
    key = next((key for key in ("json_dict", "pydantic") if isinstance(fields.get(key), dict)), "raw")
    return RunResult(Located(fields, source) / key, _OUTPUT_FIELDS) if "raw" in fields else None


@rules.TOOL_ARGUMENTS.register_by_key("tool_args")
def unwrap_tool_usage(usage: dict[str, Any], source: Source) -> Located | None:
    return Located(usage, source) / "tool_args" if usage.keys() == {"tool_name", "tool_args"} else None


# DSPy's predictions and messages.
_INTERNAL_FIELDS = {"history", "trajectory", "reasoning", "termination_reason"}


@rules.PARTS.register_by_tag("type", "tool_call", "tool_result")
def parse_dspy_tool_part(part: dict[str, Any], source: Source) -> list[Part] | None:
    match part:
        case {"type": "tool_call", "name": name, "input": arguments}:
            return [CallPart(part.get("id"), name, arguments, source)]
        case {"type": "tool_result", "id": call_id, "content": content}:
            return [ResultPart(call_id, part.get("name"), content, source / "content", part.get("is_error") is True)]
    return None


@rules.RUN_RESULTS.register_by_key("termination_reason", "trajectory")
def parse_react_prediction(prediction: dict[str, Any], source: Source) -> RunResult | None:
    """The answer consists of the signature's output fields: every field that is not in `_INTERNAL_FIELDS`."""
    payload = Located(prediction, source)
    steps = prediction["trajectory"] if (payload / "trajectory" / "tool_name_0").value else {}
    if not steps and not isinstance((payload / "history" / "messages").value, list):
        return None
    history = []
    for number in takewhile(lambda number: f"tool_name_{number}" in steps, count()):
        name, step_source = steps[f"tool_name_{number}"], source / "trajectory" / f"observation_{number}"
        result = steps.get(f"observation_{number}")
        failed = isinstance(result, str) and result.startswith(f"Execution error in {name}:")
        call = CallPart(None, name, steps.get(f"tool_args_{number}"), step_source)
        history.append(Message("assistant", [call, ResultPart(None, name, result, step_source, failed)], step_source))
    fields = {key: value for key, value in prediction.items() if key not in _INTERNAL_FIELDS}
    answer = payload / min(fields) if len(fields) == 1 else Located(fields, source.to_final())
    return RunResult(answer, prediction.keys(), history, answer_tool="finish" if steps else "submit")


@rules.TOOL_NAMES.register_by_type(str)
def parse_dspy_tool_name(name: str, source: Source) -> str | None:
    if name.startswith("Tool."):
        return name.removeprefix("Tool.")
    # `...Tool.__call__` is a smolagents class name, not a tool name.
    return name.removesuffix(".__call__") if name.endswith(".__call__") and not name.endswith("Tool.__call__") else None


# The pi agent toolkit, on which Flue and other harnesses are built.
rules.ROLES |= {"toolresult": "tool"}
rules.IGNORED_FIELDS |= {"textSignature", "api", "provider", "stopReason", "responseId"}


@rules.PARTS.register_by_tag("type", "toolCall")
def parse_pi_tool_call(part: dict[str, Any], source: Source) -> list[Part]:
    return [CallPart(part.get("id"), part.get("name"), part.get("arguments"), source)]


# LlamaIndex's chat messages, agent outputs and tool outputs.
rules.ROLES |= {"chatbot": "assistant"}
rules.IGNORED_FIELDS |= {"block_type"}
rules.MESSAGE_FIELDS |= {"blocks": parse_parts}


@rules.PARTS.register_by_tag("block_type", "text", "thinking", "tool_call", "cache", "citation")
@rules.PARTS.register_by_tag("block_type", "image", "audio", "video", "document")
def parse_block(fields: dict[str, Any], source: Source) -> list[Part] | None:
    match fields["block_type"]:
        case "text":
            return parse_text_field(fields, "text", source)
        case "thinking":
            return [ReasoningPart(source)]
        case "tool_call":
            return [CallPart(fields.get("tool_call_id"), fields.get("tool_name"), fields.get("tool_kwargs"), source)]
        case "citation":
            return parse_parts(fields.get("cited_content"), source / "cited_content")
        case "cache":
            return []
    return [MediaPart(fields["block_type"], fields.get("title") or fields.get("url"), source)]


@rules.RESPONSES.register_by_key("message")
def parse_chat_response(response: dict[str, Any], source: Source) -> list[Message] | None:
    match response:
        case {"message": {"role": str(), "blocks": list()} as message, "raw": _}:
            return rules.MESSAGES.apply(message, source / "message")
    return None


@rules.RUN_RESULTS.register_by_key("current_agent_name", "result")
def parse_agent_output(output: dict[str, Any], source: Source) -> RunResult | None:
    payload = Located(output, source)
    if "current_agent_name" not in output:  # the enclosing StopEvent
        return RunResult(payload / "result", ()) if (payload / "result" / "current_agent_name").value else None
    answer = payload / ("response" if output.get("structured_response") is None else "structured_response")
    fields = {"response", "current_agent_name", "raw", "tool_calls", "retry_messages"}
    return RunResult(answer, fields) if "response" in output else None


# Also registered by `content` and `is_error`, since the MCP rule would otherwise match those keys first.
@rules.TOOL_RESULTS.register_by_key("raw_output", "content", "is_error")
def unwrap_tool_output(output: dict[str, Any], source: Source) -> ToolWrapper | None:
    if not output.keys() >= {"tool_name", "raw_output"}:
        return None
    content = output.get("blocks") or output.get("content") or output.get("raw_output")
    fields, failed = {"tool_name", "raw_output", "blocks", "content", "is_error"}, output.get("is_error") is True
    hidden_fields = {"raw_output"} if find_lost_text(Located(output, source) / "raw_output", content) else set()
    return ToolWrapper(content, fields, failed, output["tool_name"], hidden_fields, duplicate_fields={"raw_input"})


@rules.TOOL_NAMES.register_by_type(str)
def match_generic_tool_name(name: str, source: Source) -> str | None:
    return "" if name.partition(".")[0] in ("FunctionTool", "QueryEngineTool", "RetrieverTool") else None
