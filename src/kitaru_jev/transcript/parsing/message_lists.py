"""Operations on lists of parsed messages: joining stream chunks, converting observations, slicing by user turn."""

import re
from itertools import groupby, takewhile

from kitaru_jev.transcript.messages import CallPart, Message, Part, ResultPart, TextPart
from kitaru_jev.transcript.parsing.fields import create_message
from kitaru_jev.transcript.source import Source

_OBSERVATION_PREFIXES = "Observation:", "Call id:", "Error:", "<tool_response>", "<tool_result>", "<function_results>"
_OBSERVATION_HEADER = re.compile(r"(?:Call id: (\S+)\n)?(?:(Error):\n|Observation:\s*)?")
_ACTION = re.compile(r"Action|Thought|Calling tools|<(?:tool|function|code)|```")


def join_chunks(messages: list[Message]) -> list[Message]:
    """Replace each sequence of stream chunks in `messages` with one message."""
    if not any(message.is_chunk for message in messages):
        return messages
    groups = (list(group) for _, group in groupby(messages, lambda message: message.is_chunk))
    return [message for group in groups for message in ([_assemble_message(group)] if group[0].is_chunk else group)]


def join_replies(messages: list[Message]) -> list[Message]:
    """Merge consecutive assistant messages that have the same speaker and no tool calls."""

    def get_group_key(message: Message) -> object:
        return str(message.speaker) if message.role == "assistant" and not message.calls else message

    groups = (list(group) for _, group in groupby(messages, get_group_key))
    return [
        Message("assistant", [part for m in group for part in m.parts], group[-1].source) if group[1:] else group[0]
        for group in groups
    ]


def convert_observations(messages: list[Message]) -> list[Message]:
    """Convert, in place, each user message that has an observation prefix and follows an action to a tool message."""
    for index in range(1, len(messages)):
        previous, text = messages[index - 1], messages[index].content
        if messages[index].role == "user" and isinstance(text, str) and text.startswith(_OBSERVATION_PREFIXES):
            # Users also report errors, often after the agent has replied with code.
            follows_action = not text.startswith("Error:") and _ACTION.search(str(previous.content))
            if previous.calls or follows_action:
                messages[index] = parse_observation(text, messages[index].content_source)
    return messages


def parse_observation(text: str, source: Source) -> Message:
    header = _OBSERVATION_HEADER.match(text)
    assert header is not None
    result = ResultPart(header[1], None, text[header.end() :], source, bool(header[2]), is_observation=True)
    return Message("tool", [result], source)


def has_user_message(messages: list[Message]) -> bool:
    return any(message.is_from_user for message in messages)


def has_tool_calls(messages: list[Message]) -> bool:
    return any(message.calls for message in messages)


def slice_through_last_user(messages: list[Message]) -> list[Message]:
    """Return `messages` up to and including the last user message."""
    return messages[: next((end for end in range(len(messages), 0, -1) if messages[end - 1].is_from_user), 0)]


def get_trailing_user_messages(messages: list[Message]) -> list[Message]:
    """Return the user messages at the end of `messages`, ignoring system messages."""
    candidates = (message for message in reversed(messages) if message.role != "system")
    return list(takewhile(lambda message: message.is_from_user, candidates))[::-1]


def get_latest_user_messages(messages: list[Message]) -> list[Message]:
    """Return the last sequence of consecutive user messages, even if replies follow it."""
    return get_trailing_user_messages(slice_through_last_user(messages))


def _assemble_message(chunks: list[Message]) -> Message:
    texts: list[TextPart] = []
    other_parts: list[Part] = []
    for part in (part for chunk in chunks for part in chunk.parts):
        if isinstance(part, TextPart) and isinstance(part.value, str):
            texts.append(part)
        elif not isinstance(part, CallPart):
            other_parts.append(part)
    first = chunks[0]
    text = TextPart("".join(part.value for part in texts), texts[0].source if len(texts) == 1 else first.source)
    calls = _assemble_calls([call for chunk in chunks for call in chunk.calls])
    return create_message(first.role, [text, *other_parts, *calls], first.source, first.speaker)


def _assemble_calls(chunks: list[CallPart]) -> list[CallPart]:
    """A named chunk starts a call, and an unnamed one extends the arguments of the latest call with its `index`."""
    groups: list[list[CallPart]] = []
    latest_by_index: dict[str, list[CallPart]] = {}
    for chunk in chunks:
        group = latest_by_index.get(str(chunk.index))
        # Some servers repeat the id and the name in every chunk.
        if group and (not chunk.name or (chunk.id and chunk.index is not None and chunk[:2] == group[0][:2])):
            group.append(chunk)
        elif chunk.name:
            groups.append([chunk])
            latest_by_index[str(chunk.index)] = groups[-1]
    texts = ("".join(chunk.arguments for chunk in group if isinstance(chunk.arguments, str)) for group in groups)
    return [group[0]._replace(arguments=text or group[0].arguments) for group, text in zip(groups, texts, strict=True)]
