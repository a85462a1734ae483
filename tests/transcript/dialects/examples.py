"""Builders of small sessions with their expected states. Each dialect's test module lists its own in `EXAMPLES`."""

import json
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import pytest
from support import build_state_for

from kitaru_jev.testing import make_session

REQUEST, SYSTEM_PROMPT, REPLY, TOOL_OUTPUT = "Where is parcel 12?", "Be brief.", "It left on Monday.", "In the depot"
ARGS, DATA, URL = {"parcel": 12}, {"late": True, "days": 2}, "https://example.com/a.png"
FAILED_ERROR, NO_RESULT_ERROR = "The call failed.", "No result was recorded, so the call may not have run."
OPENAI_CALL = {"id": "c1", "type": "function", "function": {"name": "track", "arguments": json.dumps(ARGS)}}
# Expected tool calls, in the format of `summarize_state`.
SUCCESSFUL_CALL = "track", ARGS, TOOL_OUTPUT
FAILED_CALL = "track", ARGS, TOOL_OUTPUT, FAILED_ERROR
PENDING_CALL = "track", ARGS, None, NO_RESULT_ERROR


class Example(NamedTuple):
    inputs: Any
    outputs: Any
    nodes: list
    expected: dict
    session_fields: dict

    @property
    def session(self):
        return make_session(self.inputs, self.outputs, self.nodes, **self.session_fields)


def summarize_state(session):
    """Return the non-empty state fields and notes. `conversation` is omitted if it is only the request and answer."""
    state = build_state_for(session, state="conversation")
    fields = state.fields
    contents = [entry["content"] for entry in fields["conversation"]]
    request_and_answer = [value for value in (fields["request"], fields["final_answer"]) if value is not None]
    notes_by_name = {"left_out": state.left_out, "gaps": state.gaps, "unrecognised": state.transcript.unrecognised}
    summary = {
        "system_prompt": fields["system_prompt"],
        "request": fields["request"],
        "calls": [
            (call["tool"], call["arguments"], call["result"], *filter(None, [call["error"], call.get("agent")]))
            for call in fields["tool_calls"]
        ],
        "conversation": None if contents == request_and_answer else contents,
        "answer": fields["final_answer"],
    } | {name: [note.source.pointer for note in notes] for name, notes in notes_by_name.items()}
    return {name: value for name, value in summary.items() if value not in (None, [])}


def parametrize_examples(examples):
    return pytest.mark.parametrize("example", examples.values(), ids=examples)


def load_dialect_examples():
    modules = (import_module(f"{__package__}.{path.stem}") for path in sorted(Path(__file__).parent.glob("test_*.py")))
    return {
        f"{module.__name__.rpartition('.test_')[2]}: {name}": example
        for module in modules
        for name, example in module.EXAMPLES.items()
    }


def make_span(attributes, **node):
    return {"node_type": "span", "attributes": attributes} | node


def make_example(inputs=REQUEST, outputs=REPLY, nodes=(), session_fields=None, **expected):
    """`expected` has the keys of `summarize_state`. `request` defaults to `REQUEST`, and `answer` to `REPLY`."""
    expected = {"request": REQUEST, "answer": REPLY} | expected
    return Example(inputs, outputs, nodes, {k: v for k, v in expected.items() if v is not None}, session_fields or {})


def make_history_example(history):
    """The output is `history`: system prompt, request, tool call, tool result, reply."""
    return make_example(outputs=history, system_prompt=SYSTEM_PROMPT, calls=[SUCCESSFUL_CALL])


def make_request_example(parts, request, **expected):
    return make_example([{"role": "user", "content": parts}], request=request, **expected)


def make_media_example(part, marker):
    return make_request_example([REQUEST, part], f"{REQUEST}\n{marker}", left_out=["/inputs/0/content/1"])


def make_reply_example(response, **expected):
    """A model call returns `response`, and the session has no output."""
    return make_example(outputs=None, nodes=[{"outputs": response}], **expected)


def make_skipped_part_example(part):
    return make_reply_example({"role": "assistant", "content": [part, REPLY]})


def make_items_example(items, *calls, **expected):
    """The output is a history with `items` between the request and the reply."""
    history = [{"role": "user", "content": REQUEST}, *items, {"role": "assistant", "content": REPLY}]
    return make_example(outputs=history, calls=list(calls) or None, **expected)


def make_parts_example(parts, *calls, **expected):
    """The output is a history in which an assistant message with `parts` precedes the reply."""
    return make_items_example([{"role": "assistant", "content": parts}], *calls, **expected)


def make_tool_example(call=SUCCESSFUL_CALL, left_out=None, **node):
    tool_node = {"tool_name": "track", "inputs": ARGS, "outputs": TOOL_OUTPUT} | node
    return make_example(nodes=[tool_node], calls=[call], left_out=left_out)


def make_attributes_example(attributes, **expected):
    """A model call has `attributes` but no inputs or outputs."""
    return make_example(None, None, [{"attributes": attributes}], **expected)


def make_user_data_example(data):
    """`data` resembles a dialect, and must stay unchanged both as a tool result and as the output."""
    node = {"tool_name": "track", "inputs": ARGS, "outputs": data}
    return make_example(outputs=data, nodes=[node, {"outputs": ""}], answer=data, calls=[("track", ARGS, data)])


def make_call_id_example(key):
    """Two tool nodes in reverse request order have no arguments, so only the call id in attribute `key` pairs them."""
    calls = [{"id": f"c{number}", "name": "track", "args": {"parcel": number}} for number in (1, 2)]
    nodes = [
        {"tool_name": "track", "outputs": f"Found {number}", "attributes": {key: f"c{number}"}} for number in (2, 1)
    ]
    expected = [("track", {"parcel": number}, f"Found {number}") for number in (2, 1)]
    return make_example(nodes=[{"outputs": {"role": "assistant", "tool_calls": calls}}, *nodes], calls=expected)
