"""Chat logs as `--sessions`."""

from pathlib import Path

import pytest
from support import (
    PARAMS,
    ROOT,
    build_state_for,
    make_assistant_message,
    make_user_message,
    read_jsonl,
    write_json,
    write_jsonl,
)

from kitaru_jev.storage.sessions.readers import read_session_files

CHAT = {"messages": [make_user_message("Hi"), make_assistant_message("Hello")]}
CALL = make_assistant_message("Let me look.", tool_calls=[{"id": "c", "function": {"name": "find", "arguments": "{}"}}])
RESULT = {"role": "tool", "tool_call_id": "c", "content": "found"}
PENDING_CALL_PART = {"type": "tool-find", "toolCallId": "c", "state": "input-available", "input": {}}
COMPLETED_CALL_PART = PENDING_CALL_PART | {"state": "output-available", "output": "found"}
TEXT_PART = {"type": "text", "text": "Done"}


@pytest.fixture
def params_path():
    return write_json("q.json", PARAMS)


def read_chats(*records):
    return list(read_session_files([Path(write_jsonl("chats.jsonl", records))]))


def test_state_has_request_tool_calls_and_answer_and_ignores_other_keys(cli, params_path):
    messages = [make_user_message("Hi"), CALL, RESULT, make_assistant_message("Done")]
    path = write_jsonl("c.jsonl", [{"messages": messages, "label": "bad", "expected": "Sorry"}])
    result = cli("check", params_path, "--sessions", path, "--json")
    assert result.json["sessions"][0]["state"] == {
        "request": "Hi",
        "tool_calls": [{"tool": "find", "arguments": {}, "result": "found", "error": None}],
        "final_answer": "Done",
    }
    assert "'expected', 'label'" in result.err


@pytest.mark.parametrize(
    "ending",
    [[make_user_message("And?")], [make_user_message("And?"), CALL], [make_user_message("And?"), CALL, RESULT], [CALL]],
)
def test_chat_without_a_trailing_reply_has_no_answer(ending):
    [view] = read_chats({"messages": CHAT["messages"] + ending})
    assert build_state_for(view).fields["final_answer"] is None


def test_trailing_replies_are_joined_into_the_answer():
    reply = [
        make_assistant_message("It is refunded in 3 days."),
        make_assistant_message("Anything else?"),
        make_assistant_message(""),
    ]
    [view] = read_chats({"messages": [*CHAT["messages"], make_user_message("And?"), CALL, RESULT, *reply]})
    assert build_state_for(view).fields["final_answer"] == "It is refunded in 3 days.\nAnything else?"


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ([COMPLETED_CALL_PART, TEXT_PART], "Done"),
        ([TEXT_PART, COMPLETED_CALL_PART], None),
        ([PENDING_CALL_PART, TEXT_PART], None),
    ],
)
def test_text_after_a_tool_result_in_the_same_message_is_the_answer(parts, expected):
    [view] = read_chats({"messages": [make_user_message("Hi"), {"role": "assistant", "parts": parts}]})
    fields = build_state_for(view).fields
    assert [call["tool"] for call in fields["tool_calls"]] == ["find"]
    assert fields["final_answer"] == expected


@pytest.mark.parametrize(
    ("column", "unread_keys"), [({"messages": None}, []), ({"observations": "Curt"}, ["observations"])]
)
def test_inputs_and_outputs_are_read_despite_an_extra_column(column, unread_keys):
    [view] = read_chats({"inputs": "Hi", "outputs": "Hello"} | column)
    assert build_state_for(view).fields["final_answer"] == "Hello"
    assert view.unread_keys == unread_keys


def test_derived_session_ids_are_stable():
    explicit_uuid = "0a0b0c0d-0000-4000-8000-000000000001"
    views = read_chats(CHAT | {"id": 7}, CHAT, CHAT | {"id": explicit_uuid})
    assert [str(view.session.id) for view in views] == [
        "025ff58c-da4b-5908-ba1b-4e3901136098",
        "57eaac28-19f9-51aa-abbd-8bfd56aa9e89",
        explicit_uuid,
    ]
    for equivalent_id in "7", 7.0:
        assert read_chats(CHAT | {"id": equivalent_id})[0].session.id == views[0].session.id
    reordered = {"id": None, "messages": [dict(reversed(message.items())) for message in CHAT["messages"]]}
    assert read_chats(reordered)[0].session.id == views[1].session.id


def test_duplicate_chats_and_conflicting_ids_are_reported(cli, jev, params_path):
    write_jsonl("c.jsonl", [CHAT, CHAT | {"id": 1}, CHAT | {"id": 1}, CHAT | {"id": 1, "name": "other"}])
    result = cli("run", params_path, "--sessions", "c.jsonl")
    assert result.status == 1
    assert "2 judged" in result.out
    assert "1 repeated" in result.out
    assert "c.jsonl, line 2 has the same id and different content" in result.out


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({"messages": []}, "at least one message"),
        ({"messages": None, "inputs": None, "outputs": None}, "at least one message"),
        ({"messages": [make_user_message("Hi"), CALL | {"role": "assistant "}]}, "Message 2 has an unknown role"),
        ({"inputs": "Hi"}, "needs both"),
        (CHAT | {"outputs": "Bye"}, "Set either"),
        (CHAT | {"id": [1]}, "a string or a number, not list"),
        (CHAT | {"metadata": "web"}, "must be an object"),
    ],
)
def test_invalid_chat_is_unreadable_with_a_reason(record, reason):
    assert reason in read_chats(record)[0].reason


def test_reports_have_the_id_name_and_metadata_but_no_placeholder_timestamp(cli, jev, params_path):
    source, run = ("--sessions", ROOT / "examples/chats.jsonl"), ("run", params_path, "--out", "r.jsonl")
    assert cli(*run, *source).status == 0
    metadata = [row["session"] for row in read_jsonl("r.jsonl") if row["session"]["external_id"] == "T-102"]
    assert metadata[0].pop("digest").startswith("c1-")
    assert metadata == [
        {"name": "wrong boots", "external_id": "T-102", "metadata": {"channel": "email"}, "models": [], "tools": []}
    ]
    assert "email" in cli("report", "r.jsonl", "--by", "metadata.channel").out
    assert "wrong size" in cli("show", "r.jsonl", "T-102", *source).out
    assert "1970" not in cli("report", "r.jsonl", "--by", "day").out
    assert cli("export", *source, "--out", "saved.jsonl").status == 0
    for command in ("report", "r.jsonl"), (*run, "--sessions", "saved.jsonl"):
        result = cli(*command, "--until", "1d")
        assert result.status == 2
        assert "start time" in result.err
