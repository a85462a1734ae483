"""Remove framework and recorder wrappers from agent outputs, tool arguments and tool results."""

from typing import Any, NamedTuple

from kitaru_jev.text import is_blank, sort_jsonb_keys
from kitaru_jev.transcript.messages import Message, TextPart, join_content
from kitaru_jev.transcript.model import TranscriptNote
from kitaru_jev.transcript.parsing import rules
from kitaru_jev.transcript.parsing.fields import parse_parts
from kitaru_jev.transcript.parsing.payloads import Containers, is_token_usage
from kitaru_jev.transcript.source import Located, decode_payload, find_lost_text

# An object with this many of a framework's fields was built by the framework, so it contains no user data.
_MIN_FRAMEWORK_FIELD_COUNT = 5
_MAX_OUTPUT_WRAPPER_DEPTH = 4
_MAX_RESULT_WRAPPER_DEPTH = 6


class UnwrappedOutput(NamedTuple):
    """An agent output without its wrappers. `containers` has the wrapper fields that may be user data."""

    answer: Located
    was_wrapped: bool
    containers: Containers
    history: list[Message]
    left_out: list[TranscriptNote]
    answer_tool: str | None = None
    is_framework_result: bool = False


class ToolResult(NamedTuple):
    """A tool result without its wrappers, which supply `failed` and the `tool` name."""

    value: Any
    failed: bool
    tool: Any
    left_out: list[TranscriptNote]


def unwrap_output(outputs: Located) -> UnwrappedOutput:
    output = UnwrappedOutput(outputs, False, (), [], [])
    for _ in range(_MAX_OUTPUT_WRAPPER_DEPTH):
        # Only the outermost string was serialized by the recorder. JSON text inside a wrapper is the model's reply.
        wrapper = output.answer if output.was_wrapped else decode_payload(output.answer)
        if (run := rules.RUN_RESULTS.apply(*wrapper)) is None:
            break
        fields = wrapper.value if isinstance(wrapper.value, dict) else {}
        answer_key = next((key for key in sort_jsonb_keys(fields) if fields[key] is run.answer.value), "")
        unknown_keys = [key for key in sort_jsonb_keys(fields) if key != answer_key and key not in run.known_fields]
        user_fields = {k: fields[k] for k in unknown_keys if not is_blank(fields[k]) and not is_token_usage(fields[k])}
        if len(fields) - len(unknown_keys) >= _MIN_FRAMEWORK_FIELD_COUNT:
            output.left_out.extend(TranscriptNote(f"the field {key!r}", wrapper.source / key) for key in user_fields)
            output, user_fields = output._replace(is_framework_result=True), {}
        output.history.extend(run.history)
        containers, answer_tool = (*output.containers, (answer_key, user_fields)), run.answer_tool or output.answer_tool
        output = output._replace(answer=run.answer, was_wrapped=True, containers=containers, answer_tool=answer_tool)
    return output


def unwrap_arguments(arguments: Located) -> Any:
    arguments = decode_payload(arguments)
    inner = rules.TOOL_ARGUMENTS.apply(*arguments)
    return arguments.value if inner is None or find_lost_text(arguments, inner.value) else decode_payload(inner).value


def unwrap_result(result: Located) -> ToolResult:
    failed, tool, left_out = False, None, list[TranscriptNote]()
    for _ in range(_MAX_RESULT_WRAPPER_DEPTH):
        value, source = result = decode_payload(result)
        if isinstance(value, list) and value and all(map(_is_text_block, value)):
            parts = parse_parts(value, source)
            # Media blocks stay unchanged, since a list of file records has the same shape. Compaction strips the bytes.
            is_text = all(isinstance(part, TextPart) for part in parts)
            if is_text and not find_lost_text(result, content := join_content(parts)):
                result = Located(content, source.to_final())
                continue
        if (wrapper := rules.TOOL_RESULTS.apply(value, source)) is None:
            break
        failed, tool = failed or wrapper.failed, wrapper.tool or tool
        if wrapper.value is value or _has_other_content(result, wrapper):
            break
        hidden_keys = (key for key in sorted(wrapper.hidden_fields) if not is_blank(value.get(key)))
        left_out += [TranscriptNote(f"the field {key!r}", source / key) for key in hidden_keys]
        result = Located(wrapper.value, source.to_final())
    return ToolResult(result.value, failed, tool, left_out)


def _has_other_content(payload: Located, wrapper: rules.ToolWrapper) -> bool:
    """Return whether replacing `payload` with `wrapper.value` would lose an unknown field or free text."""
    value, source = payload
    if isinstance(value, dict):
        skipped_keys = {*wrapper.hidden_fields, *wrapper.duplicate_fields}
        fields = {key: item for key, item in value.items() if not is_blank(item) and key not in skipped_keys}
        if fields.keys() - wrapper.known_fields:
            return True
        value = [item for item in fields.values() if item is not wrapper.value]
    return bool(find_lost_text(Located(value, source), wrapper.value))


def _is_text_block(block: Any) -> bool:
    """Reject a tool's records, which can resemble text blocks but have more fields. LangChain adds an `lc_` id."""
    if not isinstance(block, dict) or len(content_keys := block.keys() & {"text", "content", "json"}) != 1:
        return False
    other_keys = block.keys() - content_keys - {"type", "block_type", "cache_control"}
    return all(is_blank(block[key]) or str(block[key]).startswith("lc_") for key in other_keys)
