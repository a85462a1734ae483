"""Separate the main agent's model calls from those of guardrails, routers, title generators and sub-agents."""

from enum import IntEnum
from typing import NamedTuple

from kitaru_jev.text import is_blank, iter_strings
from kitaru_jev.transcript.extraction.system_prompt import find_step_system_prompt
from kitaru_jev.transcript.messages import Message, TextPart
from kitaru_jev.transcript.parsing import message_lists
from kitaru_jev.transcript.parsing.message_lists import get_trailing_user_messages, has_tool_calls
from kitaru_jev.transcript.recording import Exchange, Step

_MAX_COMPARISON_COUNT = 8


class Similarity(IntEnum):
    UNRELATED = 0
    SUBSTRING = 1
    EXACT = 2


class MainAgent(NamedTuple):
    """The main agent's model `calls`, including those with an unrecognised prompt.

    `input_call` is the first call that received the user's input. `input_texts` are the longest strings of that input.
    """

    calls: list[Step]
    input_call: Step | None
    input_texts: list[str]


def find_main_agent(exchange: Exchange) -> MainAgent:
    """Select the thread of model calls that received the input of `exchange` and produced its output."""
    calls = [step for step in exchange.main_steps if step.is_model_call]
    threads = _group_threads(calls)
    input_texts = _get_input_texts(exchange) or _infer_input_texts(list(threads)[:_MAX_COMPARISON_COUNT])
    has_follow_up = any(get_trailing_user_messages(thread[-1].prompt) for thread in threads.values() if len(thread) > 1)
    if len(threads) < 2 and not has_follow_up:
        return MainAgent(calls, next(iter(threads), None), input_texts)
    output_texts = set(iter_strings(exchange.outputs.value))
    excluded = {call for thread in threads.values() for call in _pop_auxiliary_calls(thread, output_texts)}

    def rank_thread(first_call: Step) -> tuple[int, ...]:
        replies = [str(message.content or "") for message in threads[first_call][-1].reply]
        evidence = compute_similarity(first_call.prompt, input_texts), not output_texts.isdisjoint(replies)
        # Without evidence all threads tie and `max` returns the first, since sub-agents start later.
        return (*evidence, len(threads[first_call]), sum(map(len, replies))) if any(evidence) else ()

    input_call = max(threads, key=rank_thread) if len(threads) > 1 else next(iter(threads))
    excluded.update(call for first_call, thread in threads.items() if first_call is not input_call for call in thread)
    return MainAgent([call for call in calls if call not in excluded], input_call, input_texts)


def select_longest(texts: set[str]) -> list[str]:
    return sorted(texts, key=lambda text: (-len(text), text))[:_MAX_COMPARISON_COUNT]


def compute_similarity(messages: list[Message], texts: list[str]) -> Similarity:
    """Return whether a user message in `messages` equals one of `texts`, contains one, or neither."""
    contents = [[m.content, *(p.value for p in m.parts if isinstance(p, TextPart))] for m in messages if m.is_from_user]
    user_texts = {text.strip() for text in iter_strings(contents)}
    if not user_texts.isdisjoint(texts):
        return Similarity.EXACT
    is_substring = any(text in user_text for text in texts for user_text in user_texts)
    return Similarity.SUBSTRING if is_substring else Similarity.UNRELATED


def _group_threads(calls: list[Step]) -> dict[Step, list[Step]]:
    """Group `calls` that share a system prompt or continue from the same user message, keyed by the first call."""
    threads: dict[Step, list[Step]] = {}
    first_calls: dict[tuple[str, str], Step] = {}
    for call in calls:
        if request := next((message for message in call.prompt if message.is_from_user), None):
            user_key = "user", str(request.content)
            system_key = "system", str(_get_system_prompt(call) or request.content)
            previous = first_calls.get(user_key)
            first_call = first_calls.get(system_key) or (call.prompt[-1] is not request and previous) or call
            first_calls[system_key] = first_call
            # A concurrent guardrail must not replace a thread that is waiting for tool results.
            if previous is None or has_tool_calls(call.reply) or not has_tool_calls(threads[previous][-1].reply):
                first_calls[user_key] = first_call
            threads.setdefault(first_call, []).append(call)
    return threads


def _pop_auxiliary_calls(thread: list[Step], output_texts: set[str]) -> list[Step]:
    """Remove and return the calls in `thread` that follow the returned reply, such as a request for a title."""
    for index in reversed(range(len(thread))):
        call = thread[index]
        if any(isinstance(message.content, str) and message.content in output_texts for message in call.reply):
            later_calls = thread[index + 1 :]
            # An importer may use the first turn's output as the session's, and a later turn is not auxiliary.
            root = None if is_blank(call.root.outputs.value) else call.root
            if all(c.root is root or _get_system_prompt(c) != _get_system_prompt(call) for c in later_calls):
                del thread[index + 1 :]
                return later_calls
            break
        if not get_trailing_user_messages(call.prompt) or not call.reply or has_tool_calls(call.reply):
            break
    return []


def _get_system_prompt(call: Step) -> object:
    if call.prompt[0].role == "system":
        return call.prompt[0].content
    return prompt.value if (prompt := find_step_system_prompt(call)) else None


def _get_input_texts(exchange: Exchange) -> list[str]:
    inputs = exchange.input_span.inputs.value if exchange.input_span else exchange.inputs.value
    if parsed := exchange.parsed_input:
        inputs = [parsed.sibling_fields, [m.content for m in message_lists.get_latest_user_messages(parsed.messages)]]
    return select_longest({text.strip() for text in iter_strings(inputs)} - {""})


def _infer_input_texts(first_calls: list[Step]) -> list[str]:
    """Infer an unrecorded input: a user message that is also embedded in another thread's prompt."""
    requests = [str(message_lists.get_latest_user_messages(call.prompt)[-1].content).strip() for call in first_calls]
    return [request for request in requests if sum(request in other for other in requests) > 1]
