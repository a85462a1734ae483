"""Each tool call is listed once, in order, with its own result, error and agent."""

import pytest
from support import build_state_fields, make_assistant_message, make_system_message, make_user_message
from transcript.builders import make_call_message, make_model_node, make_result_message, make_span_node, make_tool_node

from kitaru_jev.transcript.tool_calls.merge import FAILED_ERROR, NO_RESULT_ERROR

ORDER = {"order": 7}
REQUEST, REPLY = make_user_message("Go"), make_assistant_message("Done")


def request_refund(*call_ids):
    return make_call_message("refund", *call_ids, arguments=ORDER)


def make_refund_node(result, **fields):
    return make_tool_node("refund", result, inputs=ORDER, **fields)


def list_calls(nodes, inputs="Go"):
    return build_state_fields(inputs, "Done", nodes)["tool_calls"]


def list_outcomes(nodes, inputs="Go"):
    return [(call["result"], call["error"]) for call in list_calls(nodes, inputs)]


def test_retry_is_distinguished_from_its_request_node():
    nodes = [
        make_model_node([REQUEST], request_refund("a")),
        make_refund_node(None, parent="0"),
        make_refund_node("declined", error="declined"),
        make_model_node([REQUEST, request_refund("a"), make_result_message("a", "declined")], request_refund("b")),
        make_refund_node(None, parent="3"),
        make_refund_node("paid"),
    ]
    assert list_outcomes(nodes) == [("declined", "declined"), ("paid", None)]


def test_unexecuted_second_request_is_not_paired_with_first_execution():
    history = [REQUEST, request_refund("a"), make_result_message("a", "paid")]
    nodes = [
        make_model_node([REQUEST], request_refund("a")),
        make_refund_node("paid"),
        make_model_node(history, request_refund("b")),
    ]
    assert list_outcomes(nodes) == [("paid", None), (None, NO_RESULT_ERROR)]
    nodes.append(make_model_node([*history, request_refund("b"), make_result_message("b", "denied")], REPLY))
    assert list_outcomes(nodes) == [("paid", None), ("denied", None)]


def test_identical_call_in_earlier_turn_is_merged_only_if_results_match():
    first_turn = [REQUEST, request_refund("a"), make_result_message("a", "paid"), make_assistant_message("Paid")]
    inputs = [*first_turn, make_user_message("Again")]
    assert list_outcomes([make_refund_node(None, error="twice")], inputs) == [("paid", None), (None, "twice")]
    assert list_outcomes([make_refund_node("paid")], inputs) == [("paid", None)]


def test_later_error_is_not_attached_to_a_call_that_shared_an_observation():
    history = [REQUEST, request_refund("a", "b"), make_user_message("Observation:\npaid, paid")]
    later_messages = [make_assistant_message("Action: next"), make_user_message("Call id: x\nError:\nno van")]
    nodes = [
        make_model_node(history[:1], history[1]),
        make_refund_node("paid"),
        make_refund_node("paid"),
        make_model_node(history, make_call_message("ship", "c", arguments=ORDER)),
        make_model_node([*history, *later_messages], REPLY),
    ]
    assert list_outcomes(nodes) == [("paid", None), ("paid", None), ("no van", FAILED_ERROR)]


def test_out_of_order_results_are_matched_by_id():
    results = [
        make_result_message("c", "3"),
        make_result_message("a", "1") | {"is_error": True},
        make_result_message("b", "2"),
    ]
    nodes = [make_model_node([REQUEST, request_refund("a", "b", "c"), *results], REPLY)]
    assert list_outcomes(nodes) == [("1", FAILED_ERROR), ("2", None), ("3", None)]


def test_call_logged_at_start_and_at_completion_is_listed_once():
    started_call = make_assistant_message(None, tool_calls=[{"id": "a", "function": {"name": "refund"}}])
    [call] = list_calls([make_model_node(None, started_call), make_model_node(None, request_refund("a"))])
    assert call["arguments"] == ORDER


def test_repeated_call_with_same_id_is_listed_twice():
    call = make_call_message("pay", "c")
    history = [REQUEST, call, make_result_message("c", "first"), call, make_result_message("c", "second")]
    nodes = [make_model_node(history[:1], call), make_model_node(history[:3], call), make_model_node(history, REPLY)]
    assert list_outcomes(nodes) == [("first", None), ("second", None)]


def test_agent_span_named_after_a_tool_is_not_an_execution():
    history = [REQUEST, request_refund("a"), make_result_message("a", "paid")]
    nodes = [
        make_span_node("Go", "Done", name="refund agent"),
        make_model_node([REQUEST], request_refund("a"), parent="0"),
        make_model_node(history, REPLY, parent="0"),
    ]
    assert list_outcomes(nodes) == [("paid", None)]


def test_node_with_root_start_time_is_ordered_by_its_request():
    start_time = "2000-01-01T00:00:00Z"
    history = [REQUEST, make_call_message("find", "a", arguments=ORDER), make_result_message("a", "found")]
    nodes = [
        make_span_node(None, None, started_at=start_time),
        make_refund_node("paid", parent="0", started_at=start_time),
        make_model_node(history[:1], history[1]),
        make_tool_node("find", "found", inputs=ORDER),
        make_model_node(history, request_refund("b")),
    ]
    assert list_outcomes(nodes) == [("found", None), ("paid", None)]


def test_calls_are_sorted_by_start_time_with_untimed_calls_last():
    nodes = [
        make_tool_node("c", started_at=None),
        make_tool_node("b", started_at="2026-01-01T10:00:00Z"),
        make_tool_node("a", started_at="2026-01-01T10:30:00+01:00"),
    ]
    assert [call["tool"] for call in list_calls(nodes)] == ["a", "b", "c"]


def test_smolagents_result_is_unwrapped():
    assert list_outcomes([make_refund_node({"_value": "paid"})]) == [("paid", None)]


ERROR_RESULT = make_user_message([{"type": "tool_result", "tool_use_id": "c", "is_error": True}])


@pytest.mark.parametrize(
    "node",
    [
        make_tool_node("pay", "exit 1", status="failed"),
        make_tool_node("pay", None, status="in_progress"),
        make_tool_node("pay", "An error occurred while running the tool. Please try again. Error: down"),
        make_tool_node("pay", {"content": [], "isError": True}),
        make_tool_node("pay", {"output": {"tool_call_id": "c", "content": "No", "status": "error"}}),
        make_model_node([REQUEST], make_call_message("pay", "c")),
        make_model_node([REQUEST, make_call_message("pay", "c"), ERROR_RESULT], "Done"),
    ],
)
def test_failed_or_unexecuted_call_has_an_error(node):
    [call] = list_calls([node])
    assert call["error"]


def test_answer_submission_is_not_listed_as_a_tool_call():
    submission = make_assistant_message(
        [{"type": "tool_call", "name": "final_result", "arguments": {"action": "refund"}}]
    )
    state = build_state_fields("Go", None, [make_model_node([REQUEST], submission)])
    assert state["tool_calls"] == []
    assert state["final_answer"] == {"action": "refund"}


def test_sub_agent_is_listed_and_named_on_its_calls():
    sub_agent_prompt = [make_system_message("Research"), make_user_message("Look it up")]
    nodes = [
        {"node_type": "subagent_call", "name": "researcher", "inputs": "Look it up", "outputs": "Found"},
        make_model_node(sub_agent_prompt, make_call_message("search", "c"), parent="0"),
        make_tool_node("search", parent="1"),
        make_model_node([make_system_message("Lead"), REQUEST], REPLY),
    ]
    state = build_state_fields("Go", "Done", nodes, state="full")
    calls = [(call["tool"], call.get("agent")) for call in state["tool_calls"]]
    assert calls == [("researcher", None), ("search", "researcher")]
    assert state["request"] == "Go"
    assert state["system_prompt"] == "Lead"
