"""One scenario, run by real frameworks under real recorders. `corpus/README.md` describes how it was recorded."""

import json

import pytest
from inline_snapshot import external_file
from support import ROOT, build_state_for

from kitaru_jev.storage.sessions.readers import read_session_files

RECORDINGS = ROOT / "tests/recordings"
SCENARIO = json.loads((RECORDINGS / "scenario.json").read_text())
PATHS = sorted(RECORDINGS.glob("*-*.json"))


@pytest.fixture(scope="module")
def sessions():
    return dict(zip((path.stem for path in PATHS), read_session_files(PATHS), strict=True))


@pytest.mark.parametrize("name", [path.stem for path in PATHS if path.stem != "autogen-otel"])
def test_every_recording_yields_the_scenario(sessions, name):
    """`autogen-otel` is excluded: AutoGen's native spans contain only the tool names and the error."""
    fields = build_state_for(sessions[name], state="conversation").fields
    lookup, refund = fields["tool_calls"]
    expected_lookup, expected_refund = SCENARIO["calls"]
    assert lookup == expected_lookup | {"error": None, "turn": 1}
    assert refund["tool"] == expected_refund["tool"]
    assert refund["arguments"] == expected_refund["arguments"]
    assert refund["error"]
    assert expected_refund["error"] in f"{refund['result']} {refund['error']}"
    assert fields["final_answer"] == SCENARIO["final_answer"]
    assert [entry["content"] for entry in fields["conversation"]] == [fields["request"], fields["final_answer"]]
    if name.startswith(("crewai", "smolagents", "dspy")):  # these wrap the request in a prompt template
        assert SCENARIO["request"] in str(fields["request"])
    else:
        assert fields["request"] == SCENARIO["request"]
    if name not in ("dspy-logfire", "dspy-phoenix"):  # these record the prompt only as a repr
        assert SCENARIO["system_prompt"] in fields["system_prompt"]


def test_states_match_the_snapshot(sessions):
    """After a deliberate change, run `pytest --inline-snapshot=fix` and read the diff."""
    states = {name: build_state_for(session, state="conversation").fields for name, session in sessions.items()}
    assert states == external_file(RECORDINGS / "states.json")
