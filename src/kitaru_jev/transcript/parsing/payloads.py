"""Find the messages in a recorded input or output payload."""

import re
from itertools import accumulate
from typing import Any, NamedTuple

from kitaru_jev.text import is_blank, sort_jsonb_keys
from kitaru_jev.transcript.messages import Message, Role, TextPart, UnknownPart
from kitaru_jev.transcript.parsing import rules
from kitaru_jev.transcript.parsing.fields import create_message, get_role, has_body, parse_message, parse_parts
from kitaru_jev.transcript.parsing.message_lists import convert_observations, join_chunks, join_replies
from kitaru_jev.transcript.source import Located, Source, decode_payload

# Messages under these keys, in order of precedence, belong to the agent. Under other keys they may be user data.
_AGENT_KEYS = ["messages", "output", "message", "response", "content"]
_AGENT_KEYS += ["new_message", "contents", "items", "input", "prompt"]
_MAX_DEPTH = 3
_MESSAGES_JSON = re.compile(r"[\[{].{0,400}?['\"](?:role|content|parts|messages?|message\.role|output)['\"]", re.S)
_ROLE_PREFIX = re.compile(r"^(system|developer|user|human|assistant|ai|tool): ", re.I | re.M)
_MESSAGE_REPR = re.compile(r"[A-Z]\w+\(\s*\w+=.{0,400}?\brole=", re.S)
_OBJECT_REPR = re.compile(r"<[\w.<> ]{1,200} at 0x[0-9a-fA-F]+>")

# The item last parsed at each list index, with its messages. Each prompt repeats the previous one as its prefix.
type ParseCache = dict[int, tuple[Any, list[Message]]]
# The objects that enclose a value, outermost first: the key that leads to the value, and the other fields.
type Containers = tuple[tuple[str, dict[str, Any]], ...]


class ExtractedMessages(NamedTuple):
    messages: list[Message]
    containers: Containers = ()

    @property
    def sibling_fields(self) -> dict[str, Any]:
        return {key: value for _, fields in self.containers for key, value in fields.items()}

    @property
    def is_agent_history(self) -> bool:
        return any(message.calls or message.results or message.role == "system" for message in self.messages)


def restore_containers(containers: Containers, value: Any) -> Any:
    """Nest `value` in `containers` if any of them has other fields, else return it unchanged."""
    if any(fields for _, fields in containers):
        for key, fields in reversed(containers):
            value = fields if is_blank(value) else {**fields, key: value}
    return value


def is_token_usage(value: Any) -> bool:
    return isinstance(value, dict) and not rules.TOKEN_COUNT_FIELDS.isdisjoint(value)


def is_object_repr(value: Any) -> bool:
    """Return whether `value` is the default Python repr of an unserializable object, such as a stream."""
    return isinstance(value, str) and bool(_OBJECT_REPR.fullmatch(value))


def find_messages(payload: Located, cache: ParseCache | None = None) -> ExtractedMessages | None:
    if isinstance(payload.value, str) and _MESSAGES_JSON.match(payload.value):
        payload = decode_payload(payload)
    if not (extracted := _search_value(*payload, 0, {} if cache is None else cache)):
        return None
    return extracted._replace(messages=convert_observations(join_chunks(extracted.messages)))


def parse_body(role: Role, body: Located) -> list[Message]:
    """Parse `body` as one message if it is text or consists of recognised parts, else return no messages."""
    value = body.value
    if isinstance(value, str):
        return [create_message(role, [TextPart(*body)], body.source)] if value.strip() else []
    parts = parse_parts(*body) if isinstance(value, dict | list) else []
    is_data = all(isinstance(item, str) for item in value) if isinstance(value, list) else parts == [TextPart(*body)]
    if not parts or is_data or any(isinstance(part, UnknownPart) for part in parts):
        return []
    message = create_message(role, parts, body.source)
    message.raw = body
    return [message]


def parse_prompt(inputs: Located, cache: ParseCache | None = None) -> list[Message]:
    """Parse the `inputs` of a model call. A system prompt in a separate field becomes the first message."""
    if isinstance(inputs.value, str) and _ROLE_PREFIX.match(inputs.value):
        segments = _ROLE_PREFIX.split(inputs.value)[1:]
        pairs = zip(map(get_role, segments[::2]), segments[1::2], strict=True)
        return [Message.from_content(role or "tool", text.rstrip("\n"), inputs.source) for role, text in pairs]
    extracted = find_messages(inputs, cache)
    inputs = decode_payload(inputs)
    if extracted:
        messages = extracted.messages
    elif (prompt := rules.PROMPTS.apply(*inputs)) and not _is_message_repr(prompt.value):
        messages = (isinstance(prompt.value, str) and parse_prompt(prompt)) or parse_body("user", prompt)
    else:
        messages = []
    # The system prompt can be a field of any object that encloses the messages.
    path = (key for key, _ in extracted.containers[:-1]) if extracted else ()
    parents = accumulate(path, Located.__truediv__, initial=inputs)
    candidates = (rules.SYSTEM_PROMPTS.apply(*parent) for parent in parents)
    return parse_system_prompt(next(filter(None, candidates), None)) + messages


def parse_system_prompt(prompt: Located | None) -> list[Message]:
    """Parse a system prompt field, whose value is text, parts or a message."""
    if prompt is None:
        return []
    if isinstance(prompt.value, str) and prompt.value.startswith("[{"):
        prompt = decode_payload(prompt)
    if isinstance(prompt.value, dict) and has_body(prompt.value):
        return [parse_message("system", *prompt)]
    return [Message("system", parse_parts(*prompt), prompt.source)]


def parse_reply(outputs: Located) -> list[Message] | None:
    """Parse the `outputs` of a model call, or return None if no dialect recognises them."""
    if extracted := find_messages(outputs):
        return join_replies(extracted.messages)
    if isinstance(outputs.value, dict) and has_body(outputs.value):
        fields = {key: value for key, value in outputs.value.items() if key in rules.MESSAGE_FIELDS}
        return [parse_message("assistant", fields, outputs.source)]
    if is_blank(outputs.value) or is_object_repr(outputs.value):
        return []
    return None if _is_message_repr(outputs.value) else parse_body("assistant", outputs) or None


def _is_message_repr(value: Any) -> bool:
    return isinstance(value, str) and bool(_MESSAGE_REPR.match(value))


def _search_value(value: Any, source: Source, depth: int, cache: ParseCache) -> ExtractedMessages | None:
    if isinstance(value, list):
        if (messages := _parse_list(value, source, cache)) is not None:
            return ExtractedMessages(messages)
        return _join_updates(value, source) if depth == 0 else None
    if not isinstance(value, dict) or depth > _MAX_DEPTH:
        return None
    if (messages := _parse_item(value, source)) is not None:
        return ExtractedMessages(messages)
    keys = {key for key, item in value.items() if isinstance(item, dict | list) and item} - {"tools"}
    for key in (*(key for key in _AGENT_KEYS if key in keys), *sort_jsonb_keys(keys.difference(_AGENT_KEYS))):
        nested = _search_value(value[key], source / key, depth + 1, cache)
        if nested and nested.messages and (key in _AGENT_KEYS or nested.containers or nested.is_agent_history):
            siblings = ((name, item) for name, item in value.items() if name != key and name not in rules.STATE_FIELDS)
            fields = {name: item for name, item in siblings if not is_blank(item) and not is_token_usage(item)}
            return ExtractedMessages(nested.messages, ((key, fields), *nested.containers))
    return None


def _parse_item(item: Any, source: Source) -> list[Message] | None:
    messages = rules.MESSAGES.apply(item, source)
    return rules.RESPONSES.apply(item, source) if messages is None else messages


def _parse_list(items: list[Any], source: Source, cache: ParseCache) -> list[Message] | None:
    if len(items) == 1 and isinstance(items[0], list) and (batch := _parse_list(items[0], source / 0, cache)):
        return batch
    parsed_items: list[list[Message] | None] = []
    for index, item in enumerate(items):
        if (cached := cache.get(index)) and cached[0] == item:
            parsed_items.append(cached[1])
        else:
            parsed_items.append(parsed := _parse_item(item, source / index))
            if parsed:
                cache[index] = item, parsed
    # A list with unrecognised items is still a message list if most items, and at least two, are messages.
    parsed_count = len(items) - parsed_items.count(None)
    if not parsed_count or (parsed_count < len(items) and parsed_count <= max(1, len(items) / 2)):
        return None
    messages = []
    for index, parsed in enumerate(parsed_items):
        if parsed is None:
            is_prompt = index == 0 and isinstance(items[0], str)  # an agent loop that started from a string prompt
            parsed = [Message.from_content("user" if is_prompt else "unknown", items[index], source / index)]
        messages += parsed
    return messages


def _join_updates(updates: list[Any], source: Source) -> ExtractedMessages | None:
    """Concatenate a stream of state `updates`, each of which contains the messages that one step added."""
    messages = []
    for index, update in enumerate(updates):
        extracted = _search_value(update, source / index, 1, {})
        if not extracted or not extracted.containers or extracted.sibling_fields:
            return None
        messages += extracted.messages
    return ExtractedMessages(messages) if messages else None
