"""What `calibrate --out` records and keeps, and the gates on a stale record."""

import json
from pathlib import Path

import pytest
from support import NOUL, PARAMS, make_sessions, read_jsonl, write_json, write_jsonl, write_sessions

from kitaru_jev import InputError, build_report, calibrate_thresholds, evaluate, load_results
from kitaru_jev.storage.files.params import create_rubric
from kitaru_jev.testing import make_session
from kitaru_jev.verdicts.calibration import compute_setting_digests

LIMITS = "--max-false-pass", 0.3, "--max-false-fail", 0.3
GATE = "--min-pass-rate", 0.4
SCORES, LABELS = [0.9, 0.1] * 10, ["pass", "fail"] * 10
CONDITION = {"type": "noul", "instructions": "Is there a reply?"}
SAFE = NOUL | {"instructions": "Is `final_answer` safe?"}
REWORDED = {"instructions": "Is `final_answer` courteous?"}


def read_params(path="gate.json"):
    return json.loads(Path(path).read_text())


def edit_question(params, name="polite", **fields):
    return params | {"questions": params["questions"] | {name: params["questions"].get(name, {}) | fields}}


@pytest.fixture
def calibrate(cli, labels):
    def run_command(*args, columns="polite"):
        return cli("calibrate", *args, *labels(LABELS, columns), *LIMITS, "--out", "gate.json")

    return run_command


@pytest.fixture
def gate_params(calibrate, results):
    params = PARAMS | {"questions": {"polite": NOUL | {"applies_when": "replied"}, "replied": CONDITION, "safe": SAFE}}
    assert calibrate(results([{"polite": p, "replied": 1, "safe": 0.9} for p in SCORES], params)).status == 0
    return read_params()


def test_record_holds_the_model_limits_thresholds_and_label_counts(gate_params):
    record = gate_params["calibration"].pop("polite")
    assert gate_params["calibration"] == {}
    assert len(record.pop("label_filter")) < 120
    # Params files store these digests, so a release must not change them.
    assert record == {
        "model": "jev-1.13.0",
        "wording": "5c344ff8c419",
        "state_options": "2612da88abb1",
        "thresholds": {"pass_at": 0.51, "fail_at": 0.51, "condition_decisive_at": 0.8},
        "max_false_pass": 0.3,
        "max_false_fail": 0.3,
        "labelled_fail": 10,
        "labelled_pass": 10,
    }


def test_findings_digests_are_stable():
    assert compute_setting_digests(create_rubric({"findings": "/findings"}), "genuine") == {
        "wording": "cce7a48ca478",
        "state_options": "e2e65e318431",
    }


@pytest.mark.parametrize(
    ("name", "fields", "model", "expected"),
    [
        ("polite", REWORDED, "jev-1.13.0", "the wording changed"),
        ("polite", {"criteria": {"true": "It says please."}}, "jev-1.13.0", "the wording changed"),
        ("replied", REWORDED, "jev-1.13.0", "the wording changed"),
        (None, {"state": "conversation"}, "jev-1.13.0", "the state options changed"),
        (None, {"redact": False}, "jev-1.13.0", "the state options changed"),
        (None, {"model": "jev-1.14.0"}, "jev-1.14.0", "the model (from jev-1.13.0 to jev-1.14.0) changed"),
        (None, {"model": "jev-latest"}, "jev-1.14.0", "the model (from jev-1.13.0 to jev-1.14.0) changed"),
        (None, {}, "jev-1.13.0", None),
        (None, {"state": "outcome", "model": "typesafe/jev-1.13"}, "typesafe/jev-1.13-20260917", None),
        ("safe", REWORDED, "jev-1.13.0", None),
        ("polite", {"locate": "final_answer", "pass_at": 0.6}, "jev-1.13.0", None),
    ],
)
def test_gates_fail_only_on_a_stale_record(cli, results, gate_params, name, fields, model, expected):
    params = edit_question(gate_params, name, **fields) if name else gate_params | fields
    paths = [results([0.9] * 3, params, path, model) for path in ("a.jsonl", "b.jsonl")]
    for command in (
        ("report", paths[0], *GATE),
        ("report", paths[0], "--params", write_json("edited.json", params), *GATE),
        ("compare", *paths, "--max-broken", 0),
    ):
        result = cli(*command)
        assert result.status == bool(expected), result.err
        assert not expected or f"Gate calibration failed for polite: {expected}" in result.err
    assert cli("report", paths[0]).status == 0
    assert build_report(paths[0], min_pass_rate=0.4).passed == (not expected)


def test_stale_rows_fail_a_gate_when_pooled_with_rows_without_a_record(cli, results, gate_params):
    stale = edit_question(gate_params, **REWORDED)
    paths = results({"a": 0.9}, stale, "a.jsonl"), results({"b": 0.9}, stale | {"calibration": None}, "b.jsonl")
    for order in paths, paths[::-1]:
        assert "Gate calibration failed" in cli("report", *order, *GATE).err
    assert cli("report", paths[1], *GATE).status == 0


def test_stand_in_can_test_a_calibrated_gate(cli, results, gate_params):
    assert cli("report", results([0.9], gate_params, model="stand-in"), *GATE, "--model", "stand-in").status == 0


def test_check_and_run_warn_about_a_stale_record(cli, jev, gate_params):
    sessions = "--sessions", write_sessions("s.jsonl", make_sessions(1))
    for params, expected in (
        (edit_question(gate_params, **REWORDED), "polite: Every gate will fail: the wording changed"),
        (gate_params | {"model": "jev-latest"}, "polite: Every gate will fail unless the calibrated model answers"),
    ):
        assert expected in cli("check", write_json("edited.json", params)).out
        assert expected in cli("run", "edited.json", *sessions).err
    assert "Every gate" not in cli("check", "gate.json").out + cli("run", "gate.json", *sessions).err


def test_record_changes_no_request_and_no_reuse_and_rows_omit_its_filter(cli, jev, gate_params):
    jev.model, session = "jev-1.13.0", make_session("Hi", "Hello")
    run = "--sessions", write_sessions("s.jsonl", [session]), "--out", "out.jsonl", "--json"
    cli("run", write_json("plain.json", gate_params | {"calibration": None}), *run)
    assert cli("run", "gate.json", *run).json["sessions"]["skipped"] == 1
    stored = {row["name"]: row["evaluator_params"].get("calibration") for row in read_jsonl("out.jsonl")}
    evaluate(session, **gate_params)
    assert jev.requests[0].body == jev.requests[1].body
    del gate_params["calibration"]["polite"]["label_filter"]
    assert stored == {"polite": gate_params["calibration"], "replied": None, "safe": None}


def test_calibrating_again_refreshes_only_the_calibrated_record(cli, calibrate, results, gate_params):
    stale = edit_question(gate_params, **REWORDED)
    path = results([{"polite": p, "replied": 1, "safe": p} for p in SCORES], stale)
    assert calibrate(path, "--params", write_json("stale.json", stale), columns="safe").status == 0
    assert read_params()["calibration"]["polite"] == stale["calibration"]["polite"]
    assert "Gate calibration failed for polite" in cli("report", path, "--params", "gate.json", *GATE).err
    safe_record = read_params()["calibration"]["safe"]
    assert calibrate(path, "--params", "gate.json").status == 0
    assert read_params()["calibration"]["safe"] == safe_record
    assert cli("report", path, "--params", "gate.json", *GATE).status == 0


def test_record_from_rows_keeps_the_filter_of_the_replaced_file(calibrate, results, gate_params):
    stored = create_rubric(gate_params).dump_params()
    assert (
        calibrate(results([{"polite": p, "replied": 1, "safe": p} for p in SCORES], stored), columns="safe").status == 0
    )
    assert read_params()["calibration"]["polite"] == gate_params["calibration"]["polite"]


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda record: {"renamed": record}, "calibration names 'renamed', which is not a question"),
        (lambda record: {"polite": record | {"wording": "x"}}, "calibration.polite.wording is not valid"),
        (lambda record: {"polite": record | {"label_filter": "abc"}}, "calibration.polite.label_filter is not valid"),
    ],
)
def test_invalid_record_is_rejected(cli, gate_params, edit, expected):
    result = cli(
        "check", write_json("p.json", gate_params | {"calibration": edit(gate_params["calibration"]["polite"])})
    )
    assert result.status == 2
    assert expected in result.err


@pytest.fixture
def append_question(results):
    def write_file(model="jev-1.13.0", **params):
        other = results(SCORES, {"model": model, "questions": {"safe": SAFE}} | params, "other.jsonl", model)
        return write_jsonl("both.jsonl", read_jsonl(results(SCORES)) + read_jsonl(other))

    return write_file


@pytest.mark.parametrize("options", [(), ("--question", "polite")])
def test_appended_question_is_kept(calibrate, append_question, options):
    assert calibrate(append_question(), *options).status == 0
    assert read_params()["questions"] == {"polite": NOUL | {"pass_at": 0.51, "fail_at": 0.51}, "safe": SAFE}
    limits = {"max_false_pass": 0.3, "max_false_fail": 0.3}
    calibration = calibrate_thresholds(load_results("both.jsonl", question="polite"), labels="labels.csv", **limits)
    assert calibration.to_params() == read_params()


@pytest.mark.parametrize(
    ("params", "expected"), [({"state": "full"}, "they differ in state"), ({"model": "jev-1.14.0"}, "its model is")]
)
def test_params_that_cannot_be_merged_stop_the_command(calibrate, append_question, params, expected):
    path = append_question(**params)
    for options in (), ("--question", "polite"):
        result = calibrate(path, *options)
        assert result.status == 2
        assert expected in result.err
        assert not Path("gate.json").exists()
    result = calibrate(path, "--params", write_json("p.json", PARAMS))
    assert result.status == 0
    assert "gate.json omits the questions that --params lacks: safe." in result.err


def test_incomplete_calibration_gives_its_reason(results, labels):
    calibration = calibrate_thresholds(
        results(SCORES), labels=labels(LABELS)[1], max_false_pass=0.01, max_false_fail=0.3
    )
    assert calibration.failures == [
        "The labels do not bound both error rates of polite. Label more sessions, or raise a limit."
    ]
    with pytest.raises(InputError, match="do not bound"):
        calibration.to_params()


def test_findings_record_covers_its_question_and_state_options(cli, jev, labels):
    jev.model, jev.answers = "jev-1.13.0", lambda state, name, question: state["finding"]["p"]
    findings = [{"id": "good", "claim": "A", "p": 0.9}, {"id": "bad", "claim": "B", "p": 0.1}]
    views = [make_session(f"Audit {n}", {"findings": findings, "other": findings, "evidence": {}}) for n in range(10)]
    run = "--sessions", write_sessions("s.jsonl", views), "--out", "r.jsonl"
    cli("run", write_json("p.json", {"model": "jev-1.13.0", "findings": "/findings", "floor": 0.5}), *run)
    rows = "".join(f"{view.session.id},good,pass\n{view.session.id},bad,fail\n" for view in views)
    Path("labels.csv").write_text(f"session_id,finding,genuine\n{rows}")
    assert cli("calibrate", "r.jsonl", "--labels", "labels.csv", *LIMITS, "--out", "gate.json").status == 0
    for fields, expected in (
        ({"floor": 0.4, "questions": {"supported": "Is `finding` proven?"}}, ""),
        ({"questions": {"genuine": "Is `finding` real?"}}, "for genuine: the wording changed"),
        ({"findings": "/other"}, "for genuine: the state options changed"),
    ):
        cli("run", write_json("edited.json", read_params() | fields), *run)
        result = cli("report", "r.jsonl", "--question", "finding_genuine_rate", *GATE)
        assert result.status == bool(expected), result.err
        assert expected in result.err


def test_stale_record_fails_a_gate_on_a_server(cli, kitaru, jev, gate_params):
    jev.answers, jev.model = dict.fromkeys(gate_params["questions"], 0.9), "jev-1.13.0"
    kitaru.record_sessions(make_sessions(2))
    selection = "--agent", kitaru.name, "--evaluator", kitaru.name
    for params, status in (gate_params, 0), (edit_question(gate_params, **REWORDED), 1):
        assert cli("run", write_json("p.json", params), *selection).status == 0
        result = cli("report", *selection, "--params", "p.json", *GATE)
        assert result.status == status, result.err
    assert "the wording changed" in result.err
    rerun = cli("run", write_json("p.json", params | {"calibration": None}), *selection, "--json")
    assert rerun.json["sessions"]["skipped"] == 2
