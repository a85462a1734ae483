"""The request and the conversation contain the user's messages, and none from tools or auxiliary model calls."""

import pytest
from support import build_state_fields, build_state_for, make_assistant_message, make_system_message, make_user_message
from transcript.builders import make_call_message, make_envelope, make_model_node, make_span_node, make_tool_node

from kitaru_jev.testing import make_session

REQUEST, REPLY = make_user_message("Go"), make_assistant_message("Done")
CALL_MESSAGE = make_call_message("find", "a", content="Looking.")
HISTORY = [REQUEST, CALL_MESSAGE, {"role": "tool", "tool_call_id": "a", "content": "found"}]
TOOL_NODE = make_tool_node("find", "found")
SECOND_TURN = [REQUEST, REPLY, make_user_message("More")]


def list_contents(nodes):
    conversation = build_state_fields("Go", "Done", nodes, state="conversation")["conversation"]
    return [entry["content"] for entry in conversation if entry["role"] != "system"]


def make_voice_span(role, text):
    direction = "input" if role == "user" else "output"
    payload = {f"{direction}s": {"message": text}, f"{direction}_text_selector": "/message"}
    return {"node_type": "span", "attributes": {"role": role}, **payload}


@pytest.mark.parametrize("resends_history", [True, False])
def test_request_contains_each_turn_once(resends_history):
    turns = [("Book it", "Sure?"), ("yes", "Really?"), ("yes", "Booked")]
    history, nodes = [make_system_message("Rules")], []
    for number, (request, reply) in enumerate(turns):
        history = [*(history if resends_history else history[:1]), make_user_message(request)]
        nodes.append(make_model_node(history, make_assistant_message(reply), trace_id=f"t{number}"))
        nodes.append(make_tool_node(f"log{number}", trace_id=f"t{number}"))
        history = [*history, make_assistant_message(reply)]
    state = build_state_fields(make_envelope(*turns), "Booked", nodes, state="conversation")
    assert state["request"] == ["Book it", "yes", "yes"]
    assert state["final_answer"] == "Booked"
    conversation = [(entry["turn"], entry["content"]) for entry in state["conversation"]]
    assert conversation == [(1, "Book it"), (1, "Sure?"), (2, "yes"), (2, "Really?"), (3, "yes"), (3, "Booked")]
    assert [(call["tool"], call["turn"]) for call in state["tool_calls"]] == [("log0", 1), ("log1", 2), ("log2", 3)]


def test_turns_are_detected_without_an_envelope():
    nodes = [make_model_node([REQUEST], REPLY), make_model_node(SECOND_TURN, make_assistant_message("Booked"))]
    assert build_state_fields("Go", "Booked", nodes)["request"] == ["Go", "More"]


def test_turn_that_starts_with_a_retriever_call_is_detected():
    retriever = make_tool_node("search", "a page", inputs={"query": "More"})
    nodes = [make_model_node([REQUEST], REPLY), retriever, make_model_node(SECOND_TURN, make_assistant_message("Ok"))]
    assert build_state_fields(None, None, nodes)["request"] == ["Go", "More"]


def test_voice_spans_are_parsed_as_turns():
    utterances = ("agent", "Hello"), ("user", "A table"), ("agent", "Done"), ("user", "Bye"), ("agent", "Bye now")
    nodes = [make_voice_span(role, text) for role, text in utterances]
    session_fields = {"output_text_selector": "/message"}
    state = build_state_fields({"message": "A table"}, {"message": "Bye now"}, nodes, session=session_fields)
    assert state["request"] == ["A table", "Bye"]
    assert state["final_answer"] == "Bye now"


def test_prompt_takes_precedence_over_structured_input():
    nodes = [make_model_node([make_user_message("Ticket 7: It broke")], REPLY)]
    assert build_state_fields({"id": 7, "body": "It broke"}, "Done", nodes)["request"] == "Ticket 7: It broke"


@pytest.mark.parametrize("template", ["Summarise: {}", "Answer 'Book it' from: {}"])
def test_prompt_that_quotes_a_tool_result_is_not_the_request(template):
    result = "Room 4 is free on Tuesday night"
    nodes = [make_tool_node("search", result), make_model_node([make_user_message(template.format(result))], REPLY)]
    assert build_state_fields("Book it", "Done", nodes)["request"] == "Book it"


def test_tool_output_in_a_user_message_is_not_the_request():
    action = make_assistant_message("Action: search")
    second_call = make_model_node([REQUEST, action, make_user_message("ok")], REPLY)
    nodes = [make_model_node([REQUEST], action), make_tool_node("search"), second_call]
    assert build_state_fields("Go", "Done", nodes)["request"] == "Go"


@pytest.mark.parametrize(("previous_reply", "is_request"), [("Action: inspect", False), ("Tell me more.", True)])
def test_observation_prefix_applies_only_after_an_action(previous_reply, is_request):
    inputs = [REQUEST, make_assistant_message(previous_reply), make_user_message("Observation: it leaks")]
    assert build_state_fields(inputs, "Done")["request"] == (["Go", "Observation: it leaks"] if is_request else "Go")


def test_prompt_that_quotes_the_previous_reply_is_not_the_request():
    prompts = ([make_system_message("Edit"), make_user_message(text)] for text in ("Write", "Improve: A draft"))
    nodes = [make_model_node(prompt, make_assistant_message("A draft")) for prompt in prompts]
    assert build_state_fields("Write", "A draft", nodes)["request"] == "Write"


def test_user_message_after_a_tool_result_is_reported_as_left_out():
    second_call = make_model_node([*HISTORY, make_user_message("Turn 2 of 20")], REPLY)
    nodes = [make_model_node([REQUEST], CALL_MESSAGE), TOOL_NODE, second_call]
    state = build_state_for(make_session("Go", "Done", nodes))
    assert state.fields["request"] == "Go"
    assert [note.source.pointer for note in state.left_out] == ["/inputs/3"]


def test_moderation_and_title_calls_are_excluded():
    nodes = [
        make_model_node([make_user_message("Is this abusive? Book it")], make_assistant_message("No")),
        make_model_node([make_system_message("Rules"), make_user_message("Book it")], make_assistant_message("Booked")),
        make_model_node([make_user_message("Write a title for: Book it")], make_assistant_message("A booking")),
    ]
    state = build_state_fields("Book it", None, nodes)
    assert state["request"] == "Book it"
    assert state["final_answer"] == "Booked"


def test_router_call_with_the_same_request_is_excluded():
    nodes = [
        make_model_node([make_system_message("Classify"), REQUEST], make_assistant_message("billing")),
        make_model_node([make_system_message("Serve"), REQUEST], REPLY),
    ]
    state = build_state_fields("Go", "Done", nodes, state="conversation")
    assert state["system_prompt"] == "Classify"
    conversation = [(entry["role"], entry["content"]) for entry in state["conversation"]]
    assert conversation == [("user", "Go"), ("system", "Serve"), ("assistant", "Done")]


@pytest.mark.parametrize("parent", [None, "0"])
def test_call_that_continues_from_the_returned_reply_is_excluded(parent):
    title_prompt = SECOND_TURN if parent else [make_system_message("Write a title"), *SECOND_TURN]
    nodes = [
        make_span_node("Go", "Done"),
        make_model_node([REQUEST], REPLY, parent),
        make_model_node(title_prompt, make_assistant_message("A title"), parent),
    ]
    assert list_contents(nodes) == ["Go", "Done"]


def test_concurrent_guardrail_does_not_replace_the_main_thread():
    nodes = [
        make_model_node([make_system_message("Help"), REQUEST], CALL_MESSAGE),
        make_model_node([make_system_message("Guard"), REQUEST], make_assistant_message("SAFE")),
        TOOL_NODE,
        make_model_node([make_system_message("Took over"), *HISTORY], REPLY),
    ]
    assert list_contents(nodes) == ["Go", "Looking.", "Done"]
