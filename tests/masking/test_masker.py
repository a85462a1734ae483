"""Placeholder numbering, propagation of a secret to its other occurrences, and masking of printed and saved output."""

import random
import string
from pathlib import Path

import pytest
from support import PARAMS, build_state_fields, read_jsonl, write_json, write_sessions

from kitaru_jev.masking import mask
from kitaru_jev.storage.sessions.readers import read_session_files
from kitaru_jev.testing import make_session

SECRET = "q7Zr-41mXv0pLw"
# Concatenated at run time, so that secret scanners do not flag them.
GITHUB_TOKEN = "ghp_" + "t9Xk2mQv7Lp0" * 3
AWS_KEY = "AKIA" + "QZXKWJVB" * 2


def test_equal_secrets_share_a_placeholder():
    first, second = GITHUB_TOKEN, AWS_KEY
    fields = build_state_fields(f"{first} {second}", f"{second}")
    assert fields["request"] == "[masked github-token #1] [masked aws-key #2]"
    assert fields["final_answer"] == "[masked aws-key #2]"


def test_secret_identified_in_an_excluded_field_is_masked_in_sent_fields():
    nodes = [{"tool_name": "vault", "outputs": '{"password": "swordfish7"}'}]
    fields = build_state_fields("Hi", "Type swordfish7, not swordfish77.", nodes, include=["final_answer"])
    assert fields == {"final_answer": "Type [masked password #1], not swordfish77."}


@pytest.mark.parametrize("field", ["metadata", "attributes", "model_params", "inputs"])
def test_secret_identified_only_in_a_node_is_masked_in_the_answer(field):
    span = {"node_type": "span", field: {"db": {"password": "t9Xk2mQv7Lp0"}}}
    assert (
        build_state_fields("Hi", "新しいものはt9Xk2mQv7Lp0です。", [span])["final_answer"]
        == "新しいものは[masked password #1]です。"
    )


def test_dictionary_word_is_masked_only_under_its_credential_name():
    fields = build_state_fields(
        "Hi", "We sell swordfish.", [{"tool_name": "vault", "outputs": {"password": "swordfish"}}]
    )
    assert fields["tool_calls"][0]["result"] == {"password": "[masked password #1]"}
    assert fields["final_answer"] == "We sell swordfish."


def test_indexed_search_finds_occurrences_of_many_secrets():
    rng = random.Random(0)
    secrets = [
        f"{''.join(rng.choices(string.ascii_letters + string.digits, k=9))}7Qx-{number}" for number in range(100)
    ]
    masked = mask([[{"password": secret} for secret in secrets], " ".join(secrets)])
    assert masked.value[1] == " ".join(masked.credentials)
    assert len(masked.credentials) == 100


def test_indexed_search_finds_a_prefix_of_another_secret_at_the_end_of_escaped_text():
    assignments = [{"password": f"t9Xk2mQv7Lp0-{number}"} for number in range(100)]
    masked = mask([assignments, "a%20t9Xk2mQv7Lp0-1"])
    assert masked.value[1] == f"a%20{masked.credentials[1]}"


def test_custom_pattern_does_not_mask_state_field_names():
    nodes = [{"tool_name": "t", "outputs": {"result": 1}}]
    fields = build_state_fields("Hi", "Bye", nodes, redact=["result|request"])
    assert fields["request"] == "Hi"
    assert fields["tool_calls"][0]["result"] == {"[masked custom #1]": 1}


def test_export_masks_every_recorded_field_and_preserves_parent_links(cli):
    key = GITHUB_TOKEN
    parent = dict.fromkeys(("name", "tool_name", "cache_key", "external_id", "trace_id", "model"), f"a {key}")
    view = make_session("Hi", "Bye", [parent, {"parent_external_id": f"a {key}"}], name=key, external_id=key)
    assert cli("export", "--sessions", write_sessions("in.jsonl", [view]), "--out", "out.jsonl").status == 0
    assert key not in Path("out.jsonl").read_text()
    [exported] = read_session_files([Path("out.jsonl")])
    assert exported.nodes[1].parent_external_id == exported.nodes[0].external_id == "a [masked github-token #1]"


def test_custom_patterns_extend_the_built_in_detectors():
    fields = build_state_fields(
        "Hi", {"note": f"EMP-1234 {AWS_KEY}", "card": 4111111111111111}, redact=[r"EMP-\d+", r"\d{16}", "z*"]
    )
    assert fields["final_answer"] == {"card": "[masked custom #1]", "note": "[masked custom #2] [masked aws-key #3]"}


def test_redact_false_disables_masking():
    assert build_state_fields("Hi", {"password": AWS_KEY}, redact=False)["final_answer"] == {"password": AWS_KEY}


@pytest.mark.parametrize("redact", [True, ["name"]])
def test_results_file_masks_a_secret_identified_only_in_a_node(cli, jev, redact):
    nodes = [{"tool_name": "log_in", "inputs": {"password": SECRET}}]
    sessions = write_sessions("sessions.jsonl", [make_session("Hi", "Hi", nodes, name=f"retry with {SECRET}")])
    params = write_json("params.json", PARAMS | {"redact": redact})
    assert cli("run", params, "--sessions", sessions, "--out", "results.jsonl").status == 0
    assert read_jsonl("results.jsonl")[0]["session"]["name"] == "retry with [masked password #1]"


def test_check_masks_a_secret_identified_only_in_the_session_error(cli):
    session = make_session("Hi", f"I tried {SECRET}.", error=f"Refused: password={SECRET}")
    result = cli(
        "check", write_json("params.json", PARAMS), "--sessions", write_sessions("s.jsonl", [session]), "--json"
    )
    assert "I tried" in result.out
    assert SECRET not in result.out
