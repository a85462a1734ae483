"""Extract the agent's final answer from the output of an exchange."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kitaru.api_models.v1.session_node import NodeType

from kitaru_jev.text import is_blank
from kitaru_jev.transcript.extraction.main_agent import MainAgent, Similarity, compute_similarity
from kitaru_jev.transcript.messages import CallPart, Message
from kitaru_jev.transcript.model import NOT_RECORDED, ExtractedValue
from kitaru_jev.transcript.parsing import payloads
from kitaru_jev.transcript.parsing.message_lists import has_tool_calls, has_user_message, join_replies
from kitaru_jev.transcript.parsing.rules import ANSWER_TOOLS, TRUNCATION_MARKERS
from kitaru_jev.transcript.parsing.wrappers import unwrap_result
from kitaru_jev.transcript.recording import Exchange
from kitaru_jev.transcript.source import SESSION_OUTPUTS, Located, decode_json, decode_payload

# Keys that only mean "the reply" and can be removed. A key such as `analysis` informs jev, so it stays.
_GENERIC_KEYS = {"text", "content", "output", "final_output", "result", "response", "message"}
_RESULT_REPR = re.compile(r"[A-Z]\w+(?:\(\w+=|:\n- )")


class AnswerContext(NamedTuple):
    """The input of each answer rule. `model_reply` is the last reply that a model call recorded in the last turn.

    `earlier_messages` are the messages that the model calls recorded up to that turn.
    """

    exchange: Exchange
    agent: MainAgent
    model_reply: Located | None = None
    failed: bool = False
    selector: str | None = None
    earlier_messages: Sequence[Message] = ()
    has_orphan_spans: bool = False

    @property
    def output(self) -> Located:
        return self.exchange.unwrapped_output.answer

    @property
    def no_answer(self) -> Located:
        """A rule's result when there is no answer. A rule that does not apply returns None instead."""
        return Located(None, self.output.source)

    @property
    def is_output_missing(self) -> bool:
        value, marker = self.output.value, TRUNCATION_MARKERS.apply(*self.output)
        if value is None:  # a null answer field in a wrapper is a recorded, empty answer
            return not any(key for key, _ in self.exchange.unwrapped_output.containers[-1:])
        # Recorders serialize a function's None result in these forms.
        if value in ("None", "null", {}):
            return not self.model_reply or decode_json(self.model_reply.value) != value
        if value == {"output": None} or value == self.exchange.inputs.value == "":
            return True
        return marker.retained is None if marker else payloads.is_object_repr(value)


def extract_answer(context: AnswerContext) -> ExtractedValue:
    """Apply the first matching rule in `ANSWER_RULES`. The value is text, a complete structured output, or None."""
    unwrapped, model_reply = context.exchange.unwrapped_output, context.model_reply
    matches = ((rule_name, answer) for rule_name, rule in ANSWER_RULES.items() if (answer := rule(context)))
    rule_name, answer = next(matches, ("the whole output", context.output))
    if answer.value is None:
        return ExtractedValue(None, answer.source, rule_name if context.failed else NOT_RECORDED)
    if unwrapped.was_wrapped and answer == context.output:
        rule_name = "the answer in the framework's result"
    if model_reply and isinstance(answer.value, str) and answer.value.strip() == model_reply.value:
        answer = answer._replace(value=model_reply.value)  # Strands appends a newline
    containers = _remove_fields(unwrapped.containers, lambda value: _is_duplicate_answer(value, answer))
    return ExtractedValue(payloads.restore_containers(containers, answer.value), answer.source, rule_name)


def extract_standalone_answer(output: Located) -> Located:
    """Extract the answer from `output` without the context of its session."""
    exchange = Exchange(0, Located(None, output.source), output)
    return Located(*extract_answer(AnswerContext(exchange, MainAgent([], None, [])))[:2])


def find_last_reply(messages: list[Message], failed: bool, tools_ran: bool = False) -> Located | None:
    """Return the last assistant content after the last user message.

    Content that accompanies a tool call counts only if the tool ran and the run has not `failed`.
    """
    for message in reversed(messages):
        tools_ran |= bool(message.results)
        if submitted_answer := next(filter(None, map(_get_submitted_answer, reversed(message.calls))), None):
            return submitted_answer
        if (message.calls and (failed or not tools_ran)) or message.is_from_user:
            return None
        if message.role == "assistant" and message.content is not None:
            return Located(message.content, message.content_source)
    return None


def get_output_history(context: AnswerContext) -> list[Message]:
    """Return the messages in the output, unless they are a structured answer that has the shape of messages."""
    parsed = context.exchange.parsed_output
    return parsed.messages if parsed and _is_agent_history(parsed, context) else []


def is_answer_tool(name: str, exchange: Exchange) -> bool:
    return name == exchange.unwrapped_output.answer_tool or ANSWER_TOOLS.apply(name, SESSION_OUTPUTS) is not None


def _reject_failed_output(context: AnswerContext) -> Located | None:
    """The recorded output of a failed run may be its error message, or the output of a nested step."""
    if not context.failed:
        return None
    steps, value = context.exchange.steps, context.output.value
    if context.is_output_missing or is_blank(value):
        return context.no_answer
    if not context.model_reply and isinstance(value, str) and any(value in (step.node.error or "") for step in steps):
        return context.no_answer
    producers = [step for step in steps if step.node.outputs == context.exchange.outputs.value]
    is_root_output = any(not step.parent and (context.model_reply or step is steps[-1].root) for step in producers)
    return context.no_answer if producers and not is_root_output else None


def _replace_missing_output(context: AnswerContext) -> Located | None:
    return context.model_reply if context.is_output_missing else None


def _replace_stale_output(context: AnswerContext) -> Located | None:
    """An importer may use the first turn's output as the session's."""
    is_stale = any(m.role == "assistant" and m.content == context.output.value for m in context.earlier_messages)
    return context.model_reply or context.no_answer if is_stale else None


def _replace_orphan_output(context: AnswerContext) -> Located | None:
    """If a trace has no root span, an importer uses the output of the first orphan span as the session's."""
    steps = context.exchange.steps if context.has_orphan_spans else []
    producers = [step for step in steps if not step.parent and step.node.outputs == context.exchange.outputs.value]
    has_later_call = producers and any(call.root.index > producers[-1].index for call in context.agent.calls)
    return context.model_reply or context.no_answer if has_later_call else None


def _select_span_output(context: AnswerContext) -> Located | None:
    """If no model call has a reply, use the output of the last span that has the name of `input_span`."""
    exchange = context.exchange
    if not context.is_output_missing:
        return None
    if not exchange.input_span or any(call.reply for call in context.agent.calls):
        return context.no_answer
    last_span = [step for step in exchange.main_steps if step.node.name == exchange.input_span.node.name][-1]
    return extract_standalone_answer(last_span.outputs)


def _replace_repr_output(context: AnswerContext) -> Located | None:
    """A recorder that cannot serialize a result stores its repr, often truncated."""
    text, reply = context.output.value, context.model_reply
    if not reply or not isinstance(text, str) or text == reply.value or not _RESULT_REPR.match(text):
        return None
    prefix = re.match(r"[^\n'\"\\]{0,20}", str(reply.value))
    return reply if text.endswith("...") or (prefix and prefix[0] and prefix[0] in text) else None


def _replace_concatenated_output(context: AnswerContext) -> Located | None:
    """Agno returns the concatenation of all the model's replies."""
    text, reply = context.output.value, context.model_reply
    if isinstance(text, dict) and len(keys := [key for key in text if not is_blank(text[key])]) == 1:
        text = text[keys[0]] if keys[0] in _GENERIC_KEYS else None
    if not reply or not isinstance(text, str) or text == reply.value:
        return None
    replies = [str(m.content) for call in context.agent.calls for m in call.reply if m.content is not None]
    return reply if len(replies) > 1 and "".join("".join(replies).split()) == "".join(text.split()) else None


def _select_structured_reply(context: AnswerContext) -> Located | None:
    """JSON that the model generated is its answer, even if it has the shape of messages."""
    output, reply = context.output, context.model_reply
    is_structured = isinstance(output.value, dict | list)
    return output if is_structured and reply and output.value == decode_json(reply.value) else None


def _select_last_message(context: AnswerContext) -> Located | None:
    parsed = context.exchange.parsed_output
    if parsed is None or not _is_agent_history(parsed, context):
        return None
    reply = find_last_reply(parsed.messages, context.failed)
    if reply is None or not context.model_reply or reply.value != context.model_reply.value:
        reply = find_last_reply(join_replies(parsed.messages), context.failed) or context.no_answer
    duplicates = [reply.value, *context.agent.input_texts]
    containers = _remove_fields(parsed.containers, lambda value: value in duplicates)
    is_incomplete = context.failed or has_tool_calls(parsed.messages[-1:])
    if reply.value is None and is_incomplete and any(fields for _, fields in containers):
        return context.no_answer
    return reply._replace(value=payloads.restore_containers(containers, reply.value))


def _select_wrapped_reply(context: AnswerContext) -> Located | None:
    """Unwrap an object that contains `model_reply` next to the run's token usage, messages or input."""
    fields, reply = context.output.value, context.model_reply
    if not reply or not isinstance(fields, dict):
        return None
    reply_keys = sorted(key for key, value in fields.items() if value == reply.value)
    other_fields = {key: value for key, value in fields.items() if key not in reply_keys and not is_blank(value)}
    user_fields = {key: value for key, value in other_fields.items() if not _is_run_metadata(value, reply, context)}
    if not reply_keys or (user_fields == other_fields and (user_fields or _GENERIC_KEYS.isdisjoint(reply_keys))):
        return None
    key = reply_keys[0]
    return Located(payloads.restore_containers(((key, user_fields),), reply.value), context.output.source / key)


def _replace_tool_output(context: AnswerContext) -> Located | None:
    """The recorded output of a run that ends with a tool call may be that tool's result."""
    exchange, output, reply = context.exchange, context.output, context.model_reply
    if reply and reply.value == output.value:
        return None
    for step in reversed(exchange.main_steps):
        if step.is_tool_call:
            is_delegated = step.contains_model_call or step.type == NodeType.SUBAGENT_CALL
            if is_delegated or is_answer_tool(step.tool_name, exchange) or output.value in (None, ""):
                return None
            is_tool_result = unwrap_result(output).value == unwrap_result(step.outputs).value
            return (not context.failed and reply) or context.no_answer if is_tool_result else None
        if step.is_model_call and not step.has_failed and not has_tool_calls(step.reply):
            break
    return None


def _select_output_text(context: AnswerContext) -> Located | None:
    """Accept a string, a list of message parts, or the stream chunks of `model_reply`."""
    output, value, reply = context.output, context.output.value, context.model_reply
    if isinstance(value, dict) and value.keys() == {"text"} and isinstance(value["text"], str):
        return context.no_answer if is_blank(value["text"]) else output / "text"
    is_stream = isinstance(value, list) and len(value) > 1 and all(isinstance(chunk, str) for chunk in value)
    if is_stream and reply and "".join(value) == reply.value:
        return output._replace(value=reply.value)
    messages = payloads.parse_body("assistant", output) if isinstance(value, str | list) else []
    if messages and not messages[0].extra_fields:
        return find_last_reply(messages, context.failed) or context.no_answer
    return context.no_answer if value is None or (isinstance(value, str) and is_blank(value)) else None


ANSWER_RULES: dict[str, Callable[[AnswerContext], Located | None]] = {
    "the session failed before it answered": _reject_failed_output,
    "the model's last reply, as no output was recorded": _replace_missing_output,
    "the model's last reply, as the output is an earlier turn's": _replace_stale_output,
    "the model's last reply, as the trace lacks its root": _replace_orphan_output,
    "the output of the last span, as the session has none": _select_span_output,
    "the model's last reply, as the output is an object's repr": _replace_repr_output,
    "the model's last reply, as the output joins them all": _replace_concatenated_output,
    "the model's structured reply": _select_structured_reply,
    "the last assistant message": _select_last_message,
    "the model's last reply, out of its wrapper": _select_wrapped_reply,
    "the text that the recorder points at": lambda context: context.output.select_text(context.selector),
    "the model's last words, as the output is a tool's": _replace_tool_output,
    "the text of the output": _select_output_text,
}


def _is_agent_history(parsed: payloads.ExtractedMessages, context: AnswerContext) -> bool:
    exchange, agent, messages = context.exchange, context.agent, parsed.messages
    if any(message.calls or message.results for message in messages):
        return True
    has_extra_fields = any(message.extra_fields for message in messages)
    if context.model_reply and (reply := find_last_reply(messages, False)) and reply.value == context.model_reply.value:
        is_model_output = any(call.outputs.value == exchange.outputs.value for call in agent.calls)
        if len(messages) > 1 or is_model_output or not has_extra_fields:
            return True
    if len(messages) < 2 or not has_user_message(messages):
        # Extra fields indicate user data only at the top level. Inside a response they belong to the provider.
        is_user_data = has_extra_fields and messages[-1].source == context.output.source
        return not parsed.sibling_fields and not is_user_data and all(m.role == "assistant" for m in messages[-1:])
    if agent.input_texts and compute_similarity(messages, agent.input_texts) != Similarity.UNRELATED:
        return True
    if exchange.parsed_input or isinstance(exchange.inputs.value, str):
        return False
    return not (parsed.sibling_fields or has_extra_fields) or messages[0].role == "system"


def _is_run_metadata(value: Any, reply: Located, context: AnswerContext) -> bool:
    is_input = value == context.exchange.inputs.value or value in context.agent.input_texts
    return is_input or payloads.is_token_usage(value) or reply.value in _list_contents(Located(value, reply.source))


def _is_duplicate_answer(value: Any, answer: Located) -> bool:
    """Return whether `value` repeats `answer`, as a string or as a message."""
    if value == answer.value:
        return isinstance(value, str)
    return _list_contents(Located(value, answer.source)) == [answer.value]


def _list_contents(payload: Located) -> list[Any]:
    parsed = payloads.find_messages(payload)
    return [message.content for message in parsed.messages] if parsed and not parsed.sibling_fields else []


def _remove_fields(containers: payloads.Containers, should_remove: Callable[[Any], bool]) -> payloads.Containers:
    return tuple((key, {k: v for k, v in fields.items() if not should_remove(v)}) for key, fields in containers)


def _get_submitted_answer(call: CallPart) -> Located | None:
    """Return the answer in the arguments of `call`, if its tool is in `ANSWER_TOOLS`."""
    if (key := ANSWER_TOOLS.apply(call.name, call.source)) is None:
        return None
    arguments = decode_payload(Located(call.arguments, call.source.to_final()))
    return arguments / key if isinstance(arguments.value, dict) and arguments.value.keys() == {key} else arguments
