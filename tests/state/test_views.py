"""The order of a state's fields, and the extraction rules that `check` reports."""

from support import PARAMS, build_state_fields, make_assistant_message, make_user_message, write_json, write_sessions

from kitaru_jev.testing import make_session


def test_state_fields_have_a_fixed_order_and_recorded_keys_are_sorted():
    nodes = [
        {"inputs": [make_user_message("Hi")], "outputs": "Done"},
        {"tool_name": "look", "inputs": {"long_key": 1, "a": 2}},
    ]
    conversation, full = (build_state_fields("Hi", "Done", nodes, state=view) for view in ("conversation", "full"))
    assert list(conversation) == ["system_prompt", "request", "conversation", "tool_calls", "final_answer"]
    assert list(full) == ["system_prompt", "request", "model_messages", "tool_calls", "final_answer"]
    assert list(conversation["tool_calls"][0]) == ["tool", "arguments", "result", "error", "turn"]
    assert list(conversation["conversation"][0]) == ["turn", "role", "content"]
    assert list(full["model_messages"][0]) == ["model", "input", "output"]
    assert list(full["tool_calls"][0]["arguments"]) == ["a", "long_key"]


def test_check_reports_rule_names_and_unrecognised_sessions(cli):
    history = {"messages": [make_user_message("Hi"), make_assistant_message("Hello")]}
    unrecognised = make_session("Hi", make_assistant_message([{"type": "hologram", "frames": 3}]))
    command = (
        "check",
        write_json("p.json", PARAMS),
        "--sessions",
        write_sessions("s.jsonl", [make_session("Hi", history), unrecognised]),
    )
    output = cli(*command).out
    assert "final_answer: the last assistant message, /outputs/messages/1/content" in output
    assert (
        f"The format of 1 session was not fully recognised:\n  {unrecognised.session.id}: a part of a message" in output
    )
    data = cli(*command, "--json").json
    assert data["unrecognised_sessions"] == 1
    assert data["sessions"][1]["read_by"]["request"] == {
        "what": "the text of the input",
        "node_id": None,
        "pointer": "/inputs",
    }
