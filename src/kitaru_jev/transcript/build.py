"""Build a `Transcript` from a `Recording`, with notes on what was dropped, omitted or not recognised."""

from collections.abc import Iterator
from typing import Any

from kitaru.api_models.v1.session_node import NodeType

from kitaru_jev.text import is_blank, iter_strings
from kitaru_jev.transcript import dialects as dialects  # importing the package registers its rules
from kitaru_jev.transcript import model
from kitaru_jev.transcript.extraction.answer import extract_standalone_answer
from kitaru_jev.transcript.extraction.conversation import Conversation, PositionedMessage, extract_conversation
from kitaru_jev.transcript.extraction.system_prompt import extract_system_prompt, is_same_system_prompt
from kitaru_jev.transcript.messages import MediaPart, Message, UnknownPart
from kitaru_jev.transcript.model import NOT_RECORDED, Event, ExtractedValue, ModelCall, TranscriptNote, Turn, Utterance
from kitaru_jev.transcript.parsing.message_lists import has_user_message
from kitaru_jev.transcript.parsing.payloads import find_messages, is_token_usage
from kitaru_jev.transcript.parsing.rules import DROPPED_STEPS, TRUNCATION_MARKERS
from kitaru_jev.transcript.recording import Exchange, Recording, Step, build_steps, split_exchanges
from kitaru_jev.transcript.source import SESSION_INPUTS, SESSION_OUTPUTS, Located, Source, find_lost_text
from kitaru_jev.transcript.tool_calls.merge import list_tool_calls

# No recorder truncates a string to fewer characters.
_MIN_TRUNCATED_LENGTH = 1000


def build_transcript(recording: Recording) -> model.Transcript:
    steps = build_steps(recording.nodes)
    exchanges = split_exchanges(recording, steps)
    conversations = [extract_conversation(recording, exchange, exchange is exchanges[-1]) for exchange in exchanges]
    system_prompt = extract_system_prompt(exchanges)
    messages = list(_deduplicate_messages(conversations, system_prompt.value))
    left_out = [note for exchange in exchanges for note in exchange.unwrapped_output.left_out]
    left_out += [note for conversation in conversations for note in conversation.left_out]
    left_out += [note for _, message in messages for note in _iter_omitted_parts(message)]
    timeline: list[tuple[model.Position, Event]] = [
        (position, Utterance(message.role, message.content, message.content_source))
        for position, message in messages
        if message.content is not None
    ]
    main_agent_name = next((step.agent for step in steps if step.agent), None)
    for exchange, conversation in zip(exchanges, conversations, strict=True):
        timeline += list_tool_calls(exchange, conversation, main_agent_name, left_out)
    gaps, prompt_gaps = _find_dropped_steps(recording, steps), list[TranscriptNote]()
    timeline.sort(key=lambda entry: entry[0])
    events = [_replace_event_markers(event, gaps, prompt_gaps) for _, event in timeline]
    answer = conversations[-1].answer
    left_out += _find_omitted_text(exchanges[-1], [answer.value, system_prompt.value, events], left_out)
    return model.Transcript(
        turns=_group_turns(events),
        request=_join_requests(events, conversations),
        answer=answer._replace(value=_replace_markers(*answer[:2], gaps)),
        system_prompt=system_prompt._replace(value=_replace_markers(*system_prompt[:2], prompt_gaps)),
        model_calls=_list_model_calls(recording, steps),
        gaps=list(dict.fromkeys(gaps)),
        system_prompt_gaps=prompt_gaps,
        left_out=list(dict.fromkeys(left_out)),
        unrecognised=list(_iter_unrecognised([message for _, message in messages], steps)),
    )


def extract_reply(outputs: Any) -> Any:
    """Return the reply if `outputs` is a message, a history or a framework's result, else `outputs` unchanged."""
    return extract_standalone_answer(Located(outputs, SESSION_OUTPUTS)).value


def get_last_input(recording: Recording) -> Any:
    """Return the input of the last exchange of `recording`, without an importer's envelope."""
    return split_exchanges(recording, build_steps(recording.nodes))[-1].inputs.value


def parse_chat_message(raw_message: object) -> Message | None:
    """Parse one item of a `messages` list, or return None if no dialect recognises it."""
    extracted = find_messages(Located({"messages": [raw_message]}, SESSION_OUTPUTS))
    return extracted.messages[-1] if extracted and extracted.messages else None


def _find_dropped_steps(recording: Recording, steps: list[Step]) -> list[TranscriptNote]:
    candidates = [(recording.metadata, Source(None, "/metadata")), (recording.inputs, SESSION_INPUTS)]
    for step in steps:
        candidates += [(step.node.metadata, step.source / "metadata"), *step.attributes[:1]]
    reasons = ((DROPPED_STEPS.apply(value, source), source) for value, source in candidates if value)
    return [TranscriptNote(reason, source) for reason, source in reasons if reason]


def _replace_markers(value: Any, source: Source, gaps: list[TranscriptNote]) -> Any:
    """Replace each truncation marker in `value` with text that jev can read, and append a note to `gaps`."""
    if isinstance(value, str):
        if len(value) < _MIN_TRUNCATED_LENGTH:
            return value
    elif isinstance(value, list):
        return [_replace_markers(item, source, gaps) for item in value]
    elif not isinstance(value, dict):
        return value
    if marker := TRUNCATION_MARKERS.apply(value, source):
        gaps.append(TranscriptNote(marker.reason, source))
        if isinstance(marker.retained, dict):
            return _replace_markers(marker.retained, source, gaps) | {"[more fields]": "[not recorded]"}
        if isinstance(marker.retained, list):
            return [*_replace_markers(marker.retained, source, gaps), "[not recorded]"]
        return "[not recorded]" if marker.retained is None else f"{marker.retained} [the rest was not recorded]"
    return value if isinstance(value, str) else {k: _replace_markers(v, source, gaps) for k, v in value.items()}


def _iter_omitted_parts(message: Message) -> Iterator[TranscriptNote]:
    for part in message.omitted_parts:
        if isinstance(part, MediaPart):
            yield TranscriptNote(part.kind, part.source)
        elif part.value is None or any(iter_strings(part.value)):
            yield TranscriptNote(f"the field {part.name!r}", part.source)


def _find_omitted_text(exchange: Exchange, retained: list[Any], left_out: list[TranscriptNote]) -> list[TranscriptNote]:
    """Report free text of the input or output that is in neither `retained` nor `left_out`.

    Such text occurs when user data has the shape of a message or of a framework's result.
    """
    notes = []
    if exchange.parsed_input and not has_user_message(exchange.parsed_input.messages):
        notes += [TranscriptNote("words beside the request", s) for s in find_lost_text(exchange.inputs, *retained)]
    if not isinstance(exchange.outputs.value, str) and not has_framework_output(exchange):
        notes += [TranscriptNote("words beside the answer", s) for s in find_lost_text(exchange.outputs, *retained)]
    reported = {note.source[:2] for note in left_out}
    return [note for note in notes if not note.source.is_within(reported)]


def has_framework_output(exchange: Exchange) -> bool:
    """Return whether the output has many of a framework's fields, token counts, or a complete history."""
    output, parsed = exchange.outputs.value, exchange.parsed_output
    has_token_usage = isinstance(output, dict) and any(map(is_token_usage, output.values()))
    has_history = bool(parsed and parsed.is_agent_history and has_user_message(parsed.messages))
    return exchange.unwrapped_output.is_framework_result or has_token_usage or has_history


def _iter_unrecognised(messages: list[Message], steps: list[Step]) -> Iterator[TranscriptNote]:
    for message in messages:
        if message.role == "unknown":
            yield TranscriptNote("an item among the messages", message.source)
        unknown_parts = (part for part in message.parts if isinstance(part, UnknownPart))
        yield from (TranscriptNote("a part of a message", part.source) for part in unknown_parts)
    # If two instrumentation layers record each call, recognising one of them is sufficient.
    calls = [step for step in steps if step.is_model_call]
    if not any(call.prompt for call in calls):
        prompts = (call.inputs for call in calls if not isinstance(call.inputs.value, str))
        yield from (TranscriptNote("a model's prompt", source) for value, source in prompts if not is_blank(value))
    if not any(call.reply for call in calls):
        yield from (TranscriptNote("a model's reply", c.outputs.source) for c in calls if c.recorded_reply is None)


def _deduplicate_messages(conversations: list[Conversation], system_prompt: Any) -> Iterator[PositionedMessage]:
    """Skip tool messages, consecutive duplicate replies, and system messages that repeat the current prompt."""
    previous: Message | None = None
    for position, message in (entry for conversation in conversations for entry in conversation.messages):
        if message.role == "system":
            if is_same_system_prompt(message.content, system_prompt):
                continue
            system_prompt = message.content
        elif message.role == "tool" or (message.role == "assistant" and previous and message.is_duplicate_of(previous)):
            continue
        previous = message
        yield position, message


def _replace_event_markers(event: Event, gaps: list[TranscriptNote], prompt_gaps: list[TranscriptNote]) -> Event:
    if isinstance(event, Utterance):
        content = _replace_markers(event.content, event.source, prompt_gaps if event.role == "system" else gaps)
        return Utterance(event.role, content, event.source)
    arguments, result = _replace_markers([event.arguments, event.result], event.source, gaps)
    return event._replace(arguments=arguments, result=result)


def _group_turns(events: list[Event]) -> list[Turn]:
    turns: list[list[Event]] = [[]]
    for event in events:
        if isinstance(event, Utterance) and event.role == "user":
            turns.append([])
        turns[-1].append(event)
    return [Turn(number, turn) for number, turn in enumerate(turns) if turn]


def _join_requests(events: list[Event], conversations: list[Conversation]) -> ExtractedValue:
    """Return the content of the only user utterance in `events`, or a list if there are several."""
    requests = [event for event in events if isinstance(event, Utterance) and event.role == "user"]
    if not requests:
        return ExtractedValue(None, SESSION_INPUTS, NOT_RECORDED)
    rule = next((c.request_rule for c in conversations if c.request_rule != NOT_RECORDED), NOT_RECORDED)
    contents = [request.content for request in requests]
    return ExtractedValue(contents if len(contents) > 1 else contents[0], requests[0].source, rule)


def _list_model_calls(recording: Recording, steps: list[Step]) -> list[ModelCall]:
    if recording.is_one_model_call:
        return [ModelCall(None, recording.inputs, recording.outputs)]
    calls = [step for step in steps if step.type == NodeType.LLM_CALL]
    return [ModelCall(c.node.model or c.node.requested_model, c.inputs.value, c.outputs.value) for c in calls]
