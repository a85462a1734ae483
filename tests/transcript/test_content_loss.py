"""Property tests on random data built from the dialects' tags and fields. `FUZZ_EXAMPLE_COUNT` sets the sample size."""

import json
import os
import random
from functools import reduce
from operator import getitem

import pytest
from kitaru.json_pointer import resolve_json_pointer
from support import build_state_for, make_assistant_message, make_user_message
from transcript.builders import shuffle_keys
from transcript.dialects.examples import ARGS, OPENAI_CALL, REPLY, REQUEST, TOOL_OUTPUT, load_dialect_examples

from kitaru_jev.testing import make_session
from kitaru_jev.transcript.build import has_framework_output
from kitaru_jev.transcript.parsing import rules
from kitaru_jev.transcript.parsing.message_lists import has_user_message
from kitaru_jev.transcript.recording import Exchange
from kitaru_jev.transcript.source import SESSION_INPUTS, SESSION_OUTPUTS, Located

EXAMPLE_COUNT = int(os.environ.get("FUZZ_EXAMPLE_COUNT", "400"))
SENTINEL = "some free text"
EXAMPLES = list(load_dialect_examples().values())


def iter_paths(value, path=()):
    """Yield (path, value) for `value` and every value nested in it."""
    yield path, value
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from iter_paths(value[key], (*path, key))


VALUES = [value for e in EXAMPLES for _, value in iter_paths([e.inputs, e.outputs, list(e.nodes)])]
FRAGMENTS = sorted({json.dumps(value) for value in VALUES if isinstance(value, dict | list) and len(str(value)) < 900})
REGISTRIES = [value for value in vars(rules).values() if isinstance(value, rules.RuleRegistry)]
TAGS = sorted({(key, tag) for registry in REGISTRIES for key, tags in registry.by_tag.items() for tag in tags})
KEYS = sorted(
    {key for text in FRAGMENTS if text[0] == "{" for key in json.loads(text)} | rules.IGNORED_FIELDS | {"a/b"}
)
SCALARS = None, True, False, 0, 1, 2.5, "", "x", "user", "error", '{"a": 1}', "[1", "{'a': (1,)}"


def generate_value(rng, depth=2):
    """Return a scalar, a list, an object with random dialect keys, or an example's fragment, possibly mutated."""
    variant = rng.randrange(6) if depth else 0
    if variant == 0:
        return rng.choice(SCALARS)
    if variant == 1:
        return [generate_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    if variant == 2:
        fields = {rng.choice(KEYS): generate_value(rng, depth - 1) for _ in range(rng.randrange(3))}
        return fields | dict([rng.choice(TAGS)])
    value = json.loads(rng.choice(FRAGMENTS))
    return value if variant == 3 else insert_value(rng, value, generate_value(rng, depth - 1))


def insert_value(rng, value, new_value):
    """Return a copy of `value` with `new_value` added or substituted at a random path."""
    root = [json.loads(json.dumps(value))]
    path, target = rng.choice(list(iter_paths(root))[1:])
    if isinstance(target, dict) and rng.random() < 0.7:
        target[rng.choice(KEYS)] = new_value
    elif isinstance(target, list) and rng.random() < 0.7:
        target.append(new_value)
    else:
        reduce(getitem, path[:-1], root)[path[-1]] = new_value
    return root[0]


def generate_payloads(rng):
    """Return the inputs, outputs and nodes of a random example with one to three mutations."""
    example = rng.choice(EXAMPLES)
    nodes = [dict(node) for node in example.nodes] or [{"inputs": example.inputs, "outputs": example.outputs}]
    session = {"inputs": example.inputs, "outputs": example.outputs}
    for _ in range(rng.randrange(1, 4)):
        target = rng.choice([session, *nodes])
        key = rng.choice(["inputs", "outputs"] if target is session else ["inputs", "outputs", "attributes"])
        target[key] = insert_value(rng, target.get(key), generate_value(rng))
    return session["inputs"], session["outputs"], nodes[: rng.choice([0, 9, 9])]


def resolve_source(session, source):
    record = next((node for node in session.nodes if node.id == source.node_id), session.session)
    return resolve_json_pointer(record.model_dump(mode="json"), source.pointer)


def make_history(result, call=OPENAI_CALL):
    call_message, result_message = make_assistant_message(None, tool_calls=[call]), {"role": "tool", "content": result}
    return [make_user_message(REQUEST), call_message, result_message, make_assistant_message(REPLY)]


PAYLOAD_BUILDERS = {
    "input": lambda data: (data, REPLY),
    "user message": lambda data: ([make_user_message(data)], REPLY),
    "user message part": lambda data: ([make_user_message([REQUEST, data])], REPLY),
    "user message in a prompt": lambda data: (None, REPLY, [{"inputs": [make_user_message([REQUEST, data])]}]),
    "node arguments": lambda data: (REQUEST, REPLY, [{"tool_name": "track", "inputs": data, "outputs": TOOL_OUTPUT}]),
    "message arguments": lambda data: (REQUEST, make_history(TOOL_OUTPUT, {"name": "track", "args": data})),
    "node result": lambda data: (REQUEST, REPLY, [{"tool_name": "track", "inputs": ARGS, "outputs": data}]),
    "message result": lambda data: (REQUEST, make_history(data)),
    "output": lambda data: (REQUEST, data),
}


def is_sentinel_sent_or_reported(*payloads):
    session = make_session(*payloads)
    state = build_state_for(session, state="conversation")
    reported = [resolve_source(session, note.source)[1] for note in state.left_out]
    return bool(state.gaps) or SENTINEL in json.dumps([state.fields, reported])


def is_user_data(location, data):
    """Exclude model requests and framework results, whose metadata is dropped by design."""
    exchange = Exchange(0, Located(data, SESSION_INPUTS), Located(data, SESSION_OUTPUTS))
    if location == "input":
        has_request = exchange.parsed_input and has_user_message(exchange.parsed_input.messages)
        return not has_request and not any(r.apply(*exchange.inputs) for r in (rules.PROMPTS, rules.SYSTEM_PROMPTS))
    if location.endswith("result"):  # LlamaIndex repeats the arguments there, and Langfuse lists tool definitions
        return not isinstance(data, dict) or data.keys().isdisjoint(("raw_input", "function"))
    return location != "output" or not has_framework_output(exchange)


def is_user_message(value):
    return [message.is_from_user for message in rules.MESSAGES.apply(value, SESSION_INPUTS) or ()] == [True]


def find_unresolved_pointers(session):
    transcript = build_state_for(session).transcript
    items = [event for turn in transcript.turns for event in turn.events]
    items += [*transcript.left_out, *transcript.gaps, *transcript.unrecognised]
    items += [item for item in (transcript.request, transcript.answer, transcript.system_prompt) if item.value]
    return [item.source.pointer for item in items if not resolve_source(session, item.source)[0]]


def serialize_state(payloads):
    state = build_state_for(make_session(*payloads), state="conversation")
    return json.dumps(state.fields), state.left_out, state.gaps


@pytest.mark.parametrize("location", PAYLOAD_BUILDERS)
def test_free_text_is_sent_or_reported(location):
    rng = random.Random(location)
    samples = (insert_value(rng, generate_value(rng), SENTINEL) for _ in range(EXAMPLE_COUNT))
    failures = [data for data in samples if not is_sentinel_sent_or_reported(*PAYLOAD_BUILDERS[location](data))]
    assert [data for data in failures if is_user_data(location, data)] == []


def test_free_text_in_user_messages_of_every_dialect_is_sent_or_reported():
    rng = random.Random(0)
    messages = [value for value in map(json.loads, FRAGMENTS) if is_user_message(value)]
    samples = (insert_value(rng, rng.choice(messages), SENTINEL) for _ in range(EXAMPLE_COUNT))
    assert [data for data in samples if not is_sentinel_sent_or_reported([data], REPLY)] == []


def test_every_source_resolves_to_a_recorded_value():
    rng = random.Random(1)
    for payloads in [*(example[:3] for example in EXAMPLES), *(generate_payloads(rng) for _ in range(EXAMPLE_COUNT))]:
        assert find_unresolved_pointers(make_session(*payloads)) == [], payloads


def test_state_of_mutated_examples_is_independent_of_key_order():
    rng = random.Random(2)
    for payloads in (generate_payloads(rng) for _ in range(EXAMPLE_COUNT)):
        assert serialize_state(payloads) == serialize_state(shuffle_keys(payloads, rng)), payloads
