"""Reconstruct the messages between the user and the main agent in one exchange, starting with the request."""

from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile
from typing import Any, NamedTuple

from kitaru_jev.text import is_blank, iter_strings
from kitaru_jev.transcript import model
from kitaru_jev.transcript.extraction import main_agent
from kitaru_jev.transcript.extraction.answer import AnswerContext, extract_answer, find_last_reply, get_output_history
from kitaru_jev.transcript.extraction.main_agent import MainAgent, Similarity, compute_similarity, select_longest
from kitaru_jev.transcript.extraction.system_prompt import find_step_system_prompt, find_system_prompt_field
from kitaru_jev.transcript.messages import Message
from kitaru_jev.transcript.model import AFTER_STEPS, BEFORE_STEPS, NOT_RECORDED, PROMPT, REPLY, TranscriptNote
from kitaru_jev.transcript.parsing import message_lists
from kitaru_jev.transcript.parsing.fields import get_role
from kitaru_jev.transcript.parsing.message_lists import get_trailing_user_messages, slice_through_last_user
from kitaru_jev.transcript.parsing.payloads import find_messages, parse_body, restore_containers
from kitaru_jev.transcript.parsing.rules import NODE_SPEAKER, PROMPTS, SETTING_FIELDS, SYSTEM_PROMPTS
from kitaru_jev.transcript.recording import Exchange, Recording, Step
from kitaru_jev.transcript.source import Located, decode_json

type PositionedMessage = tuple[model.Position, Message]

_MIN_QUOTE_LENGTH = 20


class Conversation(NamedTuple):
    """The `messages` that an exchange adds. The `initial_messages` of the first exchange include earlier history."""

    initial_messages: list[Message]
    request_rule: str
    messages: list[PositionedMessage]
    answer: model.ExtractedValue
    left_out: list[TranscriptNote]


def extract_conversation(recording: Recording, exchange: Exchange, is_last: bool) -> Conversation:
    agent, number = main_agent.find_main_agent(exchange), exchange.number
    messages: list[PositionedMessage] = [
        ((number, step.index, REPLY), message) for step in exchange.main_steps if (message := _parse_voice_span(step))
    ]
    if any(message.is_from_user for _, message in messages):
        request_rule, initial = "the user's spoken turns", list[Message]()
    else:
        request_rule, initial = extract_initial_messages(RequestContext(exchange, agent, recording.input_selector))
        if number:  # earlier exchanges supply the history
            start = len(slice_through_last_user(initial)) - len(message_lists.get_latest_user_messages(initial))
            initial = initial[start:]
        messages = [((number, BEFORE_STEPS, PROMPT, i), m) for i, m in enumerate(initial) if m.role != "system"]
        messages += _iter_model_call_messages(exchange, agent)
    calls = [step for step in exchange.main_steps if not step.is_span]
    # An importer may mark a session as completed although its last model call failed.
    failed = (recording.failed and is_last) or any(call.has_failed and call is calls[-1] for call in agent.calls[-1:])
    step_messages = [message for position, message in messages if position[1] != BEFORE_STEPS]
    reply = find_last_reply(step_messages, failed, tools_ran=bool(calls) and calls[-1].is_tool_call)
    earlier, selector = slice_through_last_user(step_messages), recording.output_selector
    context = AnswerContext(exchange, agent, reply, failed, selector, earlier, recording.has_orphan_spans)
    answer = extract_answer(context)
    if not step_messages:
        messages += _list_output_messages(context)
    if answer.value is not None and not _is_last_message(answer.value, messages):
        messages.append(((number, AFTER_STEPS, REPLY), Message.from_content("assistant", answer.value, answer.source)))
    return Conversation(initial, request_rule, messages, answer, list(_iter_injected_messages(agent, messages)))


class RequestContext(NamedTuple):
    exchange: Exchange
    agent: MainAgent
    selector: str | None


def extract_initial_messages(context: RequestContext) -> tuple[str, list[Message]]:
    """Return the name and messages of the first rule in `REQUEST_RULES` that finds the most user messages."""
    candidates = [(NOT_RECORDED, []), *((rule_name, rule(context)) for rule_name, rule in REQUEST_RULES.items())]
    return max(candidates, key=lambda candidate: sum(message.is_from_user for message in candidate[1]))


def _parse_voice_span(step: Step) -> Message | None:
    """Parse a span that represents one utterance, as voice recorders write them."""
    speaker = step.find_attribute(NODE_SPEAKER) if step.is_span else None
    match role := get_role(speaker.value) if speaker else None:
        case "user":
            text = step.inputs.resolve_selector(step.node.input_text_selector)
        case "assistant":
            text = step.outputs.resolve_selector(step.node.output_text_selector)
        case _:
            return None
    return None if is_blank(text.value) else Message.from_content(role, *text)


def _iter_model_call_messages(exchange: Exchange, agent: MainAgent) -> Iterator[PositionedMessage]:
    agent_calls, previous_call, tool_steps = set(agent.calls), agent.input_call, list[Step]()
    for step in exchange.steps:
        if step in agent_calls:
            prefix = exchange.number, step.index
            if system_prompt := find_step_system_prompt(step):
                yield (*prefix, PROMPT, -1), Message.from_content("system", *system_prompt)
            for message in _find_new_user_messages(previous_call, step, tool_steps) if previous_call else ():
                yield (*prefix, PROMPT, step.prompt.index(message)), message
            yield from (((*prefix, REPLY, i), m) for i, m in enumerate(step.reply) if m.role not in ("user", "system"))
            previous_call, tool_steps = (step if step.prompt else previous_call), []
        elif step.is_tool_call:
            tool_steps.append(step)


def _find_new_user_messages(previous_call: Step, call: Step, tool_steps: list[Step]) -> list[Message]:
    """Return the user messages that `call` adds, excluding retries and prompts generated from the previous reply."""
    if not (messages := get_trailing_user_messages(call.prompt)) or _has_same_prompt(previous_call, call):
        return []
    if not (replies := [str(message.content) for message in previous_call.reply if message.content is not None]):
        return []
    if tool_steps:  # the messages may be tool output, unless they were a tool's input, such as a retriever's query
        tool_inputs = main_agent.select_longest(set(iter_strings([step.inputs.value for step in tool_steps])))
        if compute_similarity(messages, tool_inputs) != Similarity.EXACT:
            return []
    has_history = any(message.role == "assistant" for message in call.prompt)
    return messages if has_history or compute_similarity(messages, replies) == Similarity.UNRELATED else []


def _has_same_prompt(first: Step, second: Step) -> bool:
    matches = map(Message.is_duplicate_of, first.prompt, second.prompt, strict=False)
    return len(first.prompt) == len(second.prompt) and all(matches)


def _list_output_messages(context: AnswerContext) -> list[PositionedMessage]:
    """Return the messages after the last user message in the output's history. They replace unrecorded model calls."""
    history = get_output_history(context) or context.exchange.unwrapped_output.history
    positions = {m.source: (context.exchange.number, AFTER_STEPS, PROMPT, index) for index, m in enumerate(history)}
    replies = message_lists.join_replies(history[len(slice_through_last_user(history)) :])
    return [(positions[message.source], message) for message in replies if message.role != "system"]


def _is_last_message(answer: object, messages: list[PositionedMessage]) -> bool:
    last = next((m for _, m in reversed(messages) if m.role in ("user", "assistant") and m.content is not None), None)
    return last is not None and last.role == "assistant" and decode_json(last.content) == decode_json(answer)


def _iter_injected_messages(agent: MainAgent, messages: list[PositionedMessage]) -> Iterator[TranscriptNote]:
    """Report omitted user messages that directly follow a tool result. Frameworks inject most, but not all, of them."""
    included_sources = {message.source for _, message in messages}
    for call in agent.calls[1:]:
        sources = [m.source for m in get_trailing_user_messages(call.prompt) if m.source not in included_sources]
        if sources and any(message.results for message in call.prompt[-len(sources) - 1 :]):
            yield from (TranscriptNote("a message in the user's role after a tool's result", s) for s in sources)


def _select_model_prompt(context: RequestContext) -> list[Message]:
    """Use the prompt of `input_call`, unless the agent's code generated it, for example from a tool result."""
    exchange, (calls, input_call, input_texts) = context.exchange, context.agent
    if input_call is None:
        return []
    # If there are earlier calls, they supply the messages that follow the user's.
    prompt = input_call.prompt if input_call is calls[0] else slice_through_last_user(input_call.prompt)
    if is_blank(exchange.inputs.value):
        return prompt
    similarity = compute_similarity(input_call.prompt, input_texts)
    if similarity == Similarity.EXACT:
        return prompt
    if similarity == Similarity.UNRELATED and (isinstance(exchange.inputs.value, str) or exchange.parsed_input):
        return []
    earlier_steps = takewhile(lambda step: step is not input_call, exchange.steps)
    tool_texts = iter_strings([step.outputs.value for step in earlier_steps if step.is_tool_call])
    quotes = select_longest({text for text in tool_texts if len(text) >= _MIN_QUOTE_LENGTH})
    return prompt if compute_similarity(input_call.prompt, quotes) == Similarity.UNRELATED else []


def _select_input_messages(context: RequestContext) -> list[Message]:
    parsed = context.exchange.parsed_input
    if not parsed or not _are_settings(parsed.sibling_fields):
        return []
    # Some recorders log the complete run as the input. The model calls supply the messages after the user's.
    return slice_through_last_user(parsed.messages) if context.agent.calls else parsed.messages


def _select_output_history(context: RequestContext) -> list[Message]:
    exchange, agent = context.exchange, context.agent
    if agent.input_call:
        return []
    history = exchange.parsed_output.messages if exchange.parsed_output else exchange.unwrapped_output.history
    is_match = is_blank(exchange.inputs.value) or compute_similarity(history, agent.input_texts) == Similarity.EXACT
    return slice_through_last_user(history) if len(history) > 1 and is_match else []


def _select_full_input(context: RequestContext) -> list[Message]:
    """Use the input without its system prompt and tool results, which have separate state fields."""
    (inputs, source), parsed = context.exchange.inputs, context.exchange.parsed_input
    if parsed and parsed.is_agent_history:
        inputs = restore_containers(parsed.containers, [m.content for m in parsed.messages if m.is_from_user])
    if system_prompt := find_system_prompt_field(context.exchange.inputs, parsed):
        inputs = _remove_value(inputs, system_prompt.value)
    return [Message.from_content("user", inputs, source)]


def _select_first_step_input(context: RequestContext) -> list[Message]:
    if not is_blank(context.exchange.inputs.value) or context.agent.input_call:
        return []
    steps = [context.exchange.input_span] if context.exchange.input_span else context.agent.calls
    for step in steps:
        parsed = find_messages(step.inputs)
        if messages := (parsed and slice_through_last_user(parsed.messages)) or _parse_input_text(step.inputs):
            return messages
    return [Message.from_content("user", *step.inputs) for step in steps[:1] if step.is_span]


REQUEST_RULES: dict[str, Callable[[RequestContext], list[Message]]] = {
    "the user's messages in the model's prompt": _select_model_prompt,
    "the user's messages in the input": _select_input_messages,
    "the user's messages in the output's history": _select_output_history,
    "the text of the input": lambda context: _parse_input_text(context.exchange.inputs, context.selector),
    "the whole input": _select_full_input,
    "the input of the first step": _select_first_step_input,
}


def _parse_input_text(inputs: Located, selector: str | None = None) -> list[Message]:
    if not isinstance(inputs.value, dict):
        return parse_body("user", inputs)
    prompt = inputs.select_text(selector)
    if prompt is None and (prompt := PROMPTS.apply(*inputs)):
        other_keys = [key for key, value in inputs.value.items() if value is not prompt.value and not is_blank(value)]
        has_ambiguous_field = SYSTEM_PROMPTS.apply(*inputs) and not find_system_prompt_field(inputs, None)
        if has_ambiguous_field or not _are_settings(other_keys):
            return []
    return parse_body("user", prompt) if prompt else []


def _are_settings(keys: Iterable[str]) -> bool:
    return all(key in SETTING_FIELDS or key in SYSTEM_PROMPTS.by_key for key in keys)


def _remove_value(inputs: Any, target: Any) -> Any:
    """Copy `inputs` without the fields, at any depth, whose value is the object `target`."""
    if not isinstance(inputs, dict):
        return inputs
    return {key: _remove_value(value, target) for key, value in inputs.items() if value is not target}
