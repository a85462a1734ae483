"""Messages are found in inputs, outputs, wrappers and model calls, in every dialect."""

import json

import pytest
from support import build_state_fields, make_assistant_message, make_system_message, make_user_message
from transcript.dialects.examples import ARGS, REPLY, REQUEST, SYSTEM_PROMPT, TOOL_OUTPUT, load_dialect_examples

# Each history has five messages: system prompt, request, tool call, tool result, reply.
HISTORIES = {
    name.partition(":")[0]: example.outputs
    for name, example in load_dialect_examples().items()
    if name.endswith(": history") and isinstance(example.outputs, list)
}
EXPECTED_STATE = {
    "request": REQUEST,
    "tool_calls": [{"tool": "track", "arguments": ARGS, "result": TOOL_OUTPUT, "error": None, "turn": 1}],
    "final_answer": REPLY,
    "system_prompt": SYSTEM_PROMPT,
    "conversation": [
        {"turn": 1, "role": "user", "content": REQUEST},
        {"turn": 1, "role": "assistant", "content": REPLY},
    ],
}
parametrize_histories = pytest.mark.parametrize("history", HISTORIES.values(), ids=HISTORIES)


@parametrize_histories
@pytest.mark.parametrize(
    "wrap", [list, lambda messages: {"messages": messages}, json.dumps], ids=["list", "object", "text"]
)
def test_history_in_output_is_parsed(history, wrap):
    assert build_state_fields(REQUEST, wrap(history), state="conversation") == EXPECTED_STATE


@parametrize_histories
@pytest.mark.parametrize(
    "tool_nodes", [[], [{"tool_name": "track", "inputs": ARGS, "outputs": TOOL_OUTPUT}]], ids=["messages", "nodes"]
)
def test_history_in_model_calls_is_parsed(history, tool_nodes):
    calls = [
        {"inputs": history[:-3], "outputs": history[-3]},
        *tool_nodes,
        {"inputs": [history[:-1]], "outputs": history[-1:]},
    ]
    envelope = {"schema_version": 1, "turns": [{"source_trace_id": "t"}]}
    assert build_state_fields(envelope, None, calls, state="conversation") == EXPECTED_STATE


@parametrize_histories
def test_excluded_fields_do_not_leak_into_included_fields(history):
    state = build_state_fields(
        {"messages": history[:-1]}, {"messages": history, "risk": "low"}, include=["request", "final_answer"]
    )
    assert state == {"request": REQUEST, "final_answer": {"risk": "low", "messages": REPLY}}


@pytest.mark.parametrize(
    "outputs",
    [
        {
            "content": {"role": "model", "parts": [{"text": REPLY}]},
            "invocation_id": "e-1",
            "actions": {"state_delta": {}},
        },
        {"type": "assistant", "message": make_assistant_message(REPLY)},
        {"content": REPLY, "run_id": "r", "metrics": {"time": 1}, "messages": HISTORIES["chat"]},
        repr({"role": "assistant", "text": REPLY}),
        repr(
            [make_assistant_message(None, tool_calls=[{"name": "t", "args": {1: b"x"}}]), make_assistant_message(REPLY)]
        ),
        {"value": {"messages": HISTORIES["langchain"]}, "interrupts": []},
        [{"step": {"messages": [message]}} for message in HISTORIES["langchain"][2:]],
        {"input": REQUEST, "output": REPLY, "intermediate_steps": [["track", TOOL_OUTPUT]]},
        {"answer": REPLY, "history": HISTORIES["chat"]},
    ],
)
def test_reply_is_unwrapped(outputs):
    assert build_state_fields(REQUEST, outputs)["final_answer"] == REPLY


@pytest.mark.parametrize(
    "outputs",
    [
        {"role": "admin", "content": "Granted"},
        {"role": "user", "name": "Account 7"},
        {"role": "assistant", "content": "Draft", "confidence": 0.4},
        {"type": "ai", "content": "Detected", "score": 3},
        {"type": "tool", "price": 12},
        {"type": "text", "text": "A caption", "language": "en"},
        {"messages": [make_assistant_message("Draft")], "refund": 40},
        {"messages": [make_user_message("Hi"), make_assistant_message("Hello")], "verdict": "fraud"},
        {"messages": ["Saved", "Sent"]},
        {"choices": [{"label": "a"}, {"label": "b"}]},
        {"reply": "One field"},
        [{"role": "agent", "employee": 1}, {"role": "user", "employee": 2}],
        {"call_id": "CA123", "summary": "Wants a refund"},
        {"type": "sales_call", "id": "7", "name": "Intro", "status": "booked"},
        {"type": "bot", "text": "Buy now"},
        {"role": "agent", "message": "Escalate"},
        {
            "messages": [
                make_user_message("Hi"),
                make_assistant_message("Hello"),
                make_user_message("Bye"),
                make_assistant_message("See you"),
            ]
        },
        {
            "title": "A sample",
            "messages": [make_system_message("Act"), make_user_message("Hi"), make_assistant_message("Hello")],
        },
        ["user", "admin"],
        [["user", "admin"], ["agent", "owner"]],
        '{"content": "plain JSON text"}',
        0,
        False,
    ],
)
def test_structured_output_is_sent_unchanged(outputs):
    assert build_state_fields(REQUEST, outputs)["final_answer"] == outputs


@pytest.mark.parametrize(
    "inputs",
    [{"ticket": 7}, {"system": "billing", "issue": "down"}, {"messages": [make_user_message("a")], "tier": "gold"}],
)
def test_unrecognised_input_is_sent_unchanged(inputs):
    assert build_state_fields(inputs, REPLY)["request"] == inputs


def test_selector_unwraps_a_wrapper_but_not_a_structured_answer():
    selector = {"output_text_selector": "/text"}
    assert (
        build_state_fields(REQUEST, {"text": REPLY, "finishReason": "stop"}, session=selector)["final_answer"] == REPLY
    )
    assert build_state_fields(REQUEST, {"text": REPLY, "amount": 5}, session=selector)["final_answer"] == {
        "text": REPLY,
        "amount": 5,
    }


@pytest.mark.parametrize(
    "node",
    [
        {"inputs": {"system": [{"type": "text", "text": SYSTEM_PROMPT}], "messages": [make_user_message(REQUEST)]}},
        {"inputs": {"system_prompt": SYSTEM_PROMPT, "items": [make_user_message(REQUEST)]}},
        {"inputs": {"config": {"system_instruction": SYSTEM_PROMPT}, "contents": REQUEST}},
        {"inputs": f"system: {SYSTEM_PROMPT}\nuser: {REQUEST}"},
        {"inputs": {"custom": {"path": SYSTEM_PROMPT}}, "system_prompt_selector": "/custom/path"},
        {"outputs": {"object": "response", "instructions": SYSTEM_PROMPT}},
        {"node_type": "span", "attributes": {"options": {"system_prompt": SYSTEM_PROMPT}}},
    ],
)
def test_system_prompt_is_extracted_from_each_supported_field(node):
    state = build_state_fields(REQUEST, REPLY, [node], state="full")
    assert state["system_prompt"] == SYSTEM_PROMPT
    assert state["request"] == REQUEST


def test_system_prompt_includes_all_blocks_when_selector_references_one():
    blocks = make_system_message([{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}])
    node = {
        "inputs": [blocks, make_system_message("Three."), make_user_message(REQUEST)],
        "system_prompt_selector": "/0/content/1/text",
    }
    assert build_state_fields(REQUEST, REPLY, [node], state="full")["system_prompt"] == "One.\nTwo.\n\nThree."


def test_system_prompt_field_is_excluded_from_request():
    state = build_state_fields({"prompt": REQUEST, "system": SYSTEM_PROMPT}, REPLY, state="full")
    assert state["request"] == REQUEST
    assert state["system_prompt"] == SYSTEM_PROMPT


@pytest.mark.parametrize(
    "inputs",
    [
        {"args": [], "kwargs": {"messages": HISTORIES["chat"][:-1]}},
        {"question": REQUEST, "chat_history": HISTORIES["chat"]},
        {"contents": REQUEST, "config": {"system_instruction": SYSTEM_PROMPT}},
        {"model": "m", "input": REQUEST, "instructions": SYSTEM_PROMPT},
    ],
)
def test_request_from_wrapped_input_excludes_system_prompt_and_tool_results(inputs):
    state = build_state_fields(inputs, REPLY, state="full")
    request_json = json.dumps(state["request"])
    assert REQUEST in request_json
    assert SYSTEM_PROMPT not in request_json
    assert TOOL_OUTPUT not in request_json
    assert state["system_prompt"] == SYSTEM_PROMPT


@pytest.mark.parametrize(
    "marker", [{"_kitaru_unsupported_type": "app.Reply"}, {"__kitaru_capture__": "max_field_bytes"}]
)
def test_dropped_value_marker_is_not_an_answer(marker):
    assert build_state_fields(REQUEST, marker)["final_answer"] is None
    assert build_state_fields(REQUEST, marker, [{"outputs": make_assistant_message(REPLY)}])["final_answer"] == REPLY


def test_truncation_markers_are_replaced_with_text():
    marker = {"_kitaru_truncated": {"reason": "limit"}}
    node = {
        "inputs": {
            "system_prompt": {"value": SYSTEM_PROMPT} | marker,
            "items": [make_user_message(REQUEST), make_assistant_message("And?"), marker],
        }
    }
    state = build_state_fields(None, REPLY, [node], state="full")
    assert state["system_prompt"] == f"{SYSTEM_PROMPT} [the rest was not recorded]"
    assert (
        build_state_fields(None, REPLY, [node], state="conversation")["conversation"][2]["content"] == "[not recorded]"
    )
