"""Decoded records are parsed by the same rules as the lines of a file."""

import json

import pytest
from support import make_assistant_message, make_user_message

from kitaru_jev.storage.sessions.readers import ChatIds, NamedSession, UnreadableSession, parse_record, parse_session
from kitaru_jev.testing import make_session

CHAT = {"messages": [make_user_message("Hi"), make_assistant_message("Hello")]}


def test_record_equals_its_json_line():
    view = parse_record(CHAT, "session 1")
    assert isinstance(view, NamedSession)
    assert view == parse_session(json.dumps(CHAT), "line 1")


def test_dumped_session_view_is_a_valid_record():
    session = make_session("Hi", "Hello", [{"tool_name": "find"}])
    view = parse_record(session.model_dump(mode="json"), "session 1")
    assert view.session == session.session
    assert view.nodes == session.nodes


@pytest.mark.parametrize("record", [{"text": "Hi"}, None])
def test_invalid_record_is_unreadable(record):
    view = parse_record(record, "session 1")
    assert view.source == "session 1"
    assert '{"messages"}' in view.reason


def test_chat_ids_rejects_a_reused_id_only_if_the_content_differs():
    chat_ids = ChatIds()
    records = {"first": CHAT | {"id": 1}, "second": CHAT | {"id": 1}, "third": CHAT | {"id": 1, "name": "other"}}
    first, second, third = (chat_ids.identify_session(parse_record(records[key], key), key) for key in records)
    assert first == second
    assert third == UnreadableSession("third", "first has the same id and different content. Use unique ids.")
