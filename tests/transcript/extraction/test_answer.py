"""The final answer of runs that fail, return no output, or return something other than the reply."""

import pytest
from support import build_state_fields, make_assistant_message, make_user_message
from transcript.builders import make_call_message, make_envelope, make_model_node, make_span_node, make_tool_node

REQUEST, REPLY = make_user_message("Go"), make_assistant_message("Done")
CALL_MESSAGE = make_call_message("find", "a", content="Looking.")
HISTORY = [REQUEST, CALL_MESSAGE, {"role": "tool", "tool_call_id": "a", "content": "found"}]
TOOL_NODE = make_tool_node("find", "found")


def get_answer(*arguments, **keywords):
    return build_state_fields(*arguments, **keywords)["final_answer"]


@pytest.mark.parametrize("status", ["failed", "completed"])
@pytest.mark.parametrize(
    ("output", "expected"), [("too long", None), ("found", None), ({}, None), ("", None), ("Sorry!", "Sorry!")]
)
def test_only_a_fallback_message_is_an_answer_after_a_failed_model_call(status, output, expected):
    nodes = [
        make_span_node("Go", output),
        make_model_node([REQUEST], CALL_MESSAGE, parent="0"),
        TOOL_NODE,
        make_model_node(HISTORY, None, parent="0", error="400: too long"),
    ]
    assert get_answer("Go", output, nodes, {"status": status}) == expected


def test_error_on_outer_instrumentation_layer_fails_the_model_call():
    nodes = [
        make_model_node([REQUEST], CALL_MESSAGE),
        TOOL_NODE,
        make_model_node(None, None, error="too long"),
        make_model_node(HISTORY, None, parent="2"),
    ]
    assert get_answer("Go", "found", nodes) is None


def test_output_of_a_step_before_the_failure_is_not_an_answer():
    nodes = [
        make_span_node(None, "step one"),
        make_model_node([REQUEST], CALL_MESSAGE, parent="0"),
        make_span_node(None, None),
        make_model_node(HISTORY, None, parent="2", error="400"),
    ]
    assert get_answer("Go", "step one", nodes) is None


def test_output_of_a_nested_span_is_not_the_answer_of_a_failed_session():
    nodes = [make_span_node(None, None), make_span_node(None, "A passage", parent="0")]
    assert get_answer("Go", "A passage", nodes, session={"error": "429"}) is None


def test_failed_session_without_output_has_no_answer():
    assert get_answer("Go", None, [make_model_node([REQUEST], REPLY)], session={"error": "boom"}) is None


@pytest.mark.parametrize("output", ["", "None", "null", {}, {"output": None}, {"finishReason": "stop"}])
def test_placeholder_output_is_replaced_by_model_reply(output):
    assert get_answer("", output, [make_model_node([REQUEST], REPLY)]) == "Done"
    assert not get_answer("", output)


def test_literal_none_from_the_model_is_an_answer():
    assert get_answer("Go", "None", [make_model_node([REQUEST], make_assistant_message("None"))]) == "None"


@pytest.mark.parametrize("output", ["Looking.Done", "Looking.\n\nDone", {"content": "Looking.Done", "tool_calls": []}])
def test_concatenated_output_is_replaced_by_last_reply(output):
    nodes = [make_model_node([REQUEST], CALL_MESSAGE), TOOL_NODE, make_model_node(HISTORY, REPLY)]
    state = build_state_fields("Go", output, nodes, state="conversation")
    assert state["final_answer"] == "Done"
    assert [entry["content"] for entry in state["conversation"]] == ["Go", "Looking.", "Done"]


def test_fields_that_duplicate_the_answer_are_removed():
    message = {"role": "model", "content": [{"text": "Done", "metadata": {"thoughtSignature": "Ej"}}]}
    output = {"finishReason": "stop", "message": message, "text": "Done", "streamedText": "Done"}
    assert get_answer("Go", output, [make_model_node("Go", output)]) == "Done"
    assert get_answer("Go", {"text": "Done"}) == "Done"


def test_output_of_an_earlier_turn_is_replaced_by_last_reply():
    second_call = make_model_node([REQUEST, REPLY, make_user_message("More")], make_assistant_message("Did more"))
    assert get_answer("Go", "Done", [make_model_node([REQUEST], REPLY), second_call]) == "Did more"


def test_content_of_a_call_that_awaits_approval_is_not_an_answer():
    assert get_answer("Go", {"messages": [REQUEST, CALL_MESSAGE], "__interrupt__": [{"value": "?"}]}) is None


@pytest.mark.parametrize("output", ["Moved", "Hello", None])
def test_turn_that_ends_with_a_tool_call_has_no_answer(output):
    nodes = [
        make_model_node([make_user_message("A person, please")], make_call_message("transfer", "c"), trace_id="t1"),
        make_tool_node("transfer", "Moved", trace_id="t1"),
    ]
    assert get_answer(make_envelope(("Hi", "Hello"), ("A person, please", None)), output, nodes) is None


def test_reply_equal_to_a_tool_result_is_an_answer():
    model_node = make_model_node([make_user_message("2+2?")], make_assistant_message("4"))
    assert get_answer("2+2?", "4", [make_tool_node("add", "4"), model_node]) == "4"
    assert get_answer("2+2?", "4", [make_tool_node("final_answer", "4")]) == "4"
