"""Find the system prompt in a recording's prompts, inputs, outputs or span attributes."""

import re
from collections.abc import Callable, Iterator

from kitaru_jev.text import is_blank
from kitaru_jev.transcript.messages import Message
from kitaru_jev.transcript.model import NOT_RECORDED, ExtractedValue
from kitaru_jev.transcript.parsing.payloads import ExtractedMessages, find_messages, parse_prompt, parse_system_prompt
from kitaru_jev.transcript.parsing.rules import NODE_PROMPT, NODE_REPLY, NODE_SYSTEM_PROMPT, SYSTEM_PROMPTS
from kitaru_jev.transcript.recording import Exchange, Step
from kitaru_jev.transcript.source import SESSION_INPUTS, Located, decode_payload

# Outside a model request, these keys may be user data.
_AMBIGUOUS_KEYS = {"system", "instructions"}
_DIGITS_OR_WHITESPACE = re.compile(r"\d+|\s+")


def extract_system_prompt(exchanges: list[Exchange]) -> ExtractedValue:
    """Return the first prompt that `SYSTEM_PROMPT_RULES` find, in their order."""
    for rule_name, rule in SYSTEM_PROMPT_RULES.items():
        if prompt := next(filter(None, rule(exchanges)), None):
            return ExtractedValue(*prompt, rule_name)
    return ExtractedValue(None, SESSION_INPUTS, NOT_RECORDED)


def find_system_prompt_field(inputs: Located, parsed_input: ExtractedMessages | None) -> Located | None:
    """Return the field of an agent's `inputs` that contains the system prompt."""
    if not isinstance(inputs.value, dict):
        return None
    is_model_request = parsed_input or not inputs.value.keys().isdisjoint(("prompt", "model"))
    fields = {key: value for key, value in inputs.value.items() if is_model_request or key not in _AMBIGUOUS_KEYS}
    return SYSTEM_PROMPTS.apply(fields, inputs.source)


def find_step_system_prompt(step: Step) -> Located | None:
    return next(filter(None, map(_join_system_messages, _iter_candidate_prompts(step))), None)


def is_same_system_prompt(first: object, second: object) -> bool:
    """Compare two prompts, ignoring digits and whitespace: a prompt often includes the current time."""
    return first == second or _DIGITS_OR_WHITESPACE.sub("", str(first)) == _DIGITS_OR_WHITESPACE.sub("", str(second))


def _join_system_messages(messages: list[Message]) -> Located | None:
    system_messages = [message for message in messages if message.role == "system" and not is_blank(message.content)]
    prompts = [message.content for message in system_messages]
    if len(prompts) < 2:
        return Located(prompts[0], system_messages[0].content_source) if prompts else None
    is_text = all(isinstance(prompt, str) for prompt in prompts)
    return Located("\n\n".join(dict.fromkeys(prompts)) if is_text else prompts, system_messages[0].source)


def _iter_candidate_prompts(step: Step) -> Iterator[list[Message]]:
    if step.is_model_call or step.inner_calls:
        yield step.prompt
        yield parse_prompt(attribute) if (attribute := step.find_attribute(NODE_PROMPT)) else []
        # A provider's response may echo the system prompt.
        for response in filter(None, (step.outputs, step.find_attribute(NODE_REPLY))):
            yield parse_system_prompt(SYSTEM_PROMPTS.apply(*decode_payload(response)))
    # A selector may reference only one block of the prompt, so the messages take precedence.
    if (selector := step.node.system_prompt_selector) is not None:
        yield step.input_messages
        yield parse_system_prompt(step.inputs.resolve_selector(selector))
    if step.is_model_call:
        yield parse_system_prompt(step.find_attribute(NODE_SYSTEM_PROMPT))


def _search_main_steps(exchanges: list[Exchange]) -> Iterator[Located | None]:
    return (find_step_system_prompt(step) for exchange in exchanges for step in exchange.main_steps)


def _search_input_and_output(exchanges: list[Exchange]) -> Iterator[Located | None]:
    for exchange in exchanges:
        field = find_system_prompt_field(exchange.inputs, exchange.parsed_input)
        yield _join_system_messages(parse_system_prompt(field))
        histories = [parsed.messages for parsed in (exchange.parsed_input, exchange.parsed_output) if parsed]
        histories.append(exchange.unwrapped_output.history)
        yield from (_join_system_messages(history) for history in histories if len(history) > 1)


def _search_span_attributes(exchanges: list[Exchange]) -> Iterator[Located | None]:
    for step in (step for exchange in exchanges for step in exchange.main_steps if step.is_span):
        yield _join_system_messages(parse_system_prompt(step.find_attribute(NODE_SYSTEM_PROMPT)))


def _search_span_messages(exchanges: list[Exchange]) -> Iterator[Located | None]:
    for step in (step for exchange in exchanges for step in exchange.main_steps if step.is_span):
        histories = (parsed.messages for parsed in map(find_messages, (step.inputs, step.outputs)) if parsed)
        yield from (_join_system_messages(history) for history in histories if len(history) > 1)


def _search_sub_agent_steps(exchanges: list[Exchange]) -> Iterator[Located | None]:
    return (find_step_system_prompt(step) for exchange in exchanges for step in exchange.steps if step.caller)


SYSTEM_PROMPT_RULES: dict[str, Callable[[list[Exchange]], Iterator[Located | None]]] = {
    "the first in a model call": _search_main_steps,
    "the one in the input or the output": _search_input_and_output,
    "the one in a span's attributes": _search_span_attributes,
    "the first among a span's messages": _search_span_messages,
    "the first in a sub-agent's call": _search_sub_agent_steps,
}
