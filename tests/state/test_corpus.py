"""The states of recordings from 13 recorders, checked against their expected content."""

import json

import pytest
from support import SHARED, build_state_for, requires_shared

from kitaru_jev.storage.sessions.readers import read_session_files

pytestmark = [requires_shared, pytest.mark.slow]


@pytest.fixture(scope="module")
def corpus():
    expected = {entry["session_id"]: entry for entry in json.loads((SHARED / "sessions/expected.json").read_text())}
    return [
        (view, expected[str(view.session.id)]) for view in read_session_files(sorted(SHARED.glob("sessions/*.jsonl")))
    ]


@pytest.fixture(scope="module")
def full_states(corpus):
    return [build_state_for(view, state="full").fields for view, _ in corpus]


def strip_whitespace(value):
    return "".join(value.split()) if isinstance(value, str) else value


def test_every_state_has_its_expected_content(corpus, full_states):
    assert len(corpus) == 130
    for (_, expected), fields in zip(corpus, full_states, strict=True):
        request = "\n".join(fields["request"]) if isinstance(fields["request"], list) else fields["request"]
        answer = fields["final_answer"]
        assert all(text in request for text in expected.get("request_has", [])), expected["key"]
        if expected["key"] == "adk":  # expected as null, but the reply is among the attributes of its model call
            assert answer == "15 multiplied by 37 is 555."
        elif "final_answer" in expected:
            assert strip_whitespace(answer) == strip_whitespace(expected["final_answer"]), expected["key"]
        if "final_answer_is_not" in expected:
            assert strip_whitespace(answer) != strip_whitespace(expected["final_answer_is_not"]), expected["key"]
        assert all(text in fields["system_prompt"] for text in expected.get("system_prompt_has", [])), expected["key"]
        assert len(fields["tool_calls"]) >= expected["min_tool_calls"], expected["key"]
        failed_call_count = sum(bool(call["error"]) for call in fields["tool_calls"])
        assert failed_call_count >= expected["min_failed_tool_calls"], expected["key"]


def test_quickstart_states_have_the_documented_fields(corpus):
    for view, expected in corpus:
        if expected["source"] == "quickstart":
            tools = [node for node in view.nodes if node.tool_name]
            assert build_state_for(view).fields == {
                "request": expected["request_has"][0],
                "tool_calls": [
                    {"tool": node.tool_name, "arguments": node.inputs, "result": node.outputs, "error": None}
                    for node in tools
                ],
                "final_answer": view.session.outputs,
            }


def test_compaction_reduces_total_size_to_a_quarter(corpus, full_states):
    sizes = [len(json.dumps(fields)) for fields in full_states]
    original_size = sum(
        len(json.dumps(build_state_for(view, state="full", compact=False).fields)) for view, _ in corpus
    )
    assert original_size >= 4 * sum(sizes)
    assert max(size for size, (_, entry) in zip(sizes, corpus, strict=True) if "taubench" in entry["source"]) < 100_000
