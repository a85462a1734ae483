"""The transcript entries that the terminal and the HTML page share."""

from hypothesis import given, settings
from hypothesis import strategies as st
from support import build_state_for, make_assistant_message, make_user_message

from kitaru_jev.render.views.transcript import Entry, Mark, build_entries
from kitaru_jev.testing import make_session
from kitaru_jev.verdicts.details import Location

TOOL_CALL = {"id": "c1", "type": "function", "function": {"name": "refund", "arguments": '{"order": 7}'}}
MESSAGES = [
    make_user_message("Refund it"),
    make_assistant_message("One moment.", tool_calls=[TOOL_CALL]),
    {"role": "tool", "tool_call_id": "c1", "content": "Declined"},
    make_assistant_message("It is done. It arrives in 3 days."),
]
SESSION = make_session({"messages": MESSAGES[:1]}, {"messages": MESSAGES})


def get_marked_texts(state, **locations):
    entries = build_entries(state, {question: [Location(*args, 0.9)] for question, args in locations.items()})
    return [segment.text for entry in entries for segment in entry.split_segments() if segment.questions]


def test_entries_are_chronological_and_include_the_answer_once():
    entries = build_entries(build_state_for(SESSION, state="conversation"))
    assert [entry.title for entry in entries] == ["user", "assistant", "refund", "final answer"]
    assert entries[2].text == 'arguments: {"order": 7}\nresult: Declined'
    assert [entry.title for entry in build_entries(build_state_for(SESSION))] == ["request", "refund", "final answer"]


def test_location_is_marked_only_if_its_quote_matches():
    state = build_state_for(SESSION, state="conversation")
    texts = get_marked_texts(state, a=("sentence 2", "It arrives in 3 days."), b=("message 1", "One moment."))
    assert texts == ["One moment.", "It arrives in 3 days."]
    assert get_marked_texts(state, a=("sentence 2", "It arrives in 4 days.")) == []


def test_field_of_structured_answer_is_marked():
    state = build_state_for(make_session("Hi", {"plan": {"days": 3, "note": "a\nb"}, "reply": "Fine"}))
    assert get_marked_texts(state, q=("field 1", "plan.days: 3")) == ["  days: 3"]
    assert get_marked_texts(state, q=("field 3", "reply: Fine")) == ["reply: Fine"]


@settings(derandomize=True, max_examples=200)
@given(st.integers(1, 3000), st.integers(0, 2999), st.integers(1, 300), st.integers(40, 600))
def test_folding_preserves_all_text_and_never_hides_a_mark(text_length, start, mark_length, max_length):
    text, start = ("abcdefg" * 500)[:text_length], start % text_length
    end = min(start + mark_length, text_length)
    segments = Entry("answer", "", text, [Mark(start, end, "q", 1)]).split_segments(max_length)
    visible_segments = [segment for segment in segments if not segment.is_fold]
    assert "".join(segment.text for segment in segments) == text
    assert "".join(segment.text for segment in visible_segments if segment.questions) == text[start:end]
    assert sum(len(segment.text) for segment in visible_segments) <= max_length + mark_length + 450
