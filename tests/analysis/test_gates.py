from pathlib import Path

import pytest
from support import NOUL, PARAMS, SCORE, make_sessions, write_json, write_sessions

from kitaru_jev.analysis.gates import GateLimits
from kitaru_jev.analysis.report import analyze_results
from kitaru_jev.storage.files.results import CHANGED_EXPERIMENT_SESSION_ERROR, CHANGED_SESSION_ERROR

CONDITIONAL = {"questions": {"polite": NOUL | {"applies_when": "asked"}, "asked": NOUL | {"pass_when": None}}}
UNPINNED = {"questions": PARAMS["questions"]}


@pytest.mark.parametrize(
    ("outcomes", "options", "status"),
    [
        ([0.9] * 4 + [0.1], ["--min-pass-rate", 0.8], 0),
        ([0.9] * 4 + ["error"], ["--min-pass-rate", 0.81], 1),
        ([0.9] * 7 + [0.5] * 93, ["--min-coverage", 0.07], 0),
        ([0.9, "unavailable"], ["--min-coverage", 0.51], 1),
        ([0.1], ["--min-pass-rate", 0], 0),
        ([], ["--min-pass-rate", 0], 1),
        ([], [], 1),
        (["error"], ["--min-coverage", 0], 1),
        ([0.9], ["--min-pass-rate", 80], 2),
        ([0.9], ["--max-false-pass", 0.5], 2),
    ],
)
def test_proportion_gates_set_the_exit_status(cli, results, outcomes, options, status):
    assert cli("report", results(outcomes), *options).status == status


@pytest.mark.parametrize(
    ("outcomes", "group", "failed_gates"),
    [
        ([0.1] * 59, "", []),
        ([0.1] * 58, "", ["max-false-pass"]),
        ([0.1] * 59 + ["error"], "", ["max-false-pass"]),
        ([0.1] * 59 + ["unavailable"], "", ["max-false-pass"]),
        ([0.1] * 59, "same", ["max-false-pass"]),
    ],
    ids=["enough", "too few", "error", "unavailable", "one group"],
)
def test_error_gate_tests_the_upper_bound(list_failed_gates, results, labels, outcomes, group, failed_gates):
    inputs = results(outcomes), *labels([f"fail,{group}"] * len(outcomes), "polite,group")
    assert list_failed_gates("report", *inputs, "--max-false-pass", 0.05, "--min-coverage", 0.9) == failed_gates


@pytest.mark.parametrize("split", ["dev", "test"])
def test_holding_every_labelled_case_fails_the_coverage_gate(load_questions, load_labels, split):
    label_source = load_labels([f"fail,{split},independent"] * 60 + [",dev"] * 300, "polite,split,drawn")
    limits = GateLimits(min_coverage=0.8, max_false_pass=0.05)
    report = analyze_results(
        load_questions([0.5] * 60 + [0.9] * 300), label_source, limits, use_test_split=split == "test"
    )
    [gate] = [gate for gate in report.gates if gate.name == "min-coverage" and gate.among == "labelled"]
    assert not gate.passed
    assert (gate.count, gate.total) == (0, 60)


def test_labelled_failure_judged_not_applicable_is_a_false_pass(cli, get_report, results, labels):
    path = results([{"polite": 0.1, "asked": 0.9}] * 59 + [{"asked": 0.1}], CONDITIONAL)
    inputs = path, *labels(["fail,dev"] * 60, "polite,split")
    assert get_report(*inputs)["sessions"]["failures_judged_not_applicable"] == ["s59"]
    assert cli("report", *inputs, "--max-false-pass", 0.05, "--min-coverage", 0).status == 1
    calibration = cli("calibrate", *inputs, "--max-false-pass", 0.05, "--max-false-fail", 0.5, "--json").json
    assert calibration["questions"]["polite"]["pass_at"] is None


@pytest.mark.parametrize(
    ("extra_cells", "absent_count"), [([], 0), (["fail,dev"] * 60, 60), (["fail,test", "n/a,dev"] * 60, 0)]
)
def test_labelled_sessions_missing_from_the_results_count_as_errors(
    load_questions, load_labels, extra_cells, absent_count
):
    label_source = load_labels(["fail,dev"] * 60 + extra_cells, "polite,split")
    limits = GateLimits(min_coverage=0.9, max_false_pass=0.05)
    _, coverage, false_pass = analyze_results(load_questions([0.1] * 60), label_source, limits).gates
    assert (coverage.count, coverage.total) == (60, 60 + absent_count)
    assert (false_pass.errors, false_pass.absent, false_pass.total) == (absent_count, absent_count, 60 + absent_count)
    assert coverage.passed == false_pass.passed == (absent_count == 0)


def test_gate_with_nothing_to_measure_fails(cli, results, labels):
    inputs = results([0.1] * 60), *labels(["fail"] * 60)
    assert cli("report", *inputs, "--max-false-fail", 1, "--min-coverage", 0).status == 1
    assert cli("report", results([{"polite": 0.9, "asked": 0}], CONDITIONAL), "--min-pass-rate", 0).status == 1
    assert cli("report", results([1], {"questions": {"s": SCORE}}), "--min-pass-rate", 0).status == 1


@pytest.mark.parametrize(
    ("params", "model", "options", "failed_gates"),
    [
        (PARAMS, "jev-1.13.0", [], []),
        (PARAMS, "typesafe/jev-1.13-20260917", [], []),
        (PARAMS, "typesafe/jev-1.13-20260917", ["--model", "jev-1.13.0", "--params", "p.json"], []),
        (PARAMS, "jev-1.14.0", [], ["model"]),
        (PARAMS, "jev-1.14.0", ["--params", "p.json"], ["model"]),
        (PARAMS, "jev-1.14.0", ["--model", "jev-1.14.0"], ["model"]),
        (UNPINNED | {"model": "jev-latest"}, "jev-1.14.0", [], []),
        (UNPINNED, "stand-in", [], ["model"]),
        (PARAMS, "stand-in", ["--params", "p.json"], ["model"]),
        (PARAMS, "stand-in", ["--model", "stand-in"], []),
        (UNPINNED, "stand-in", ["--model", "stand-in", "--params", "p.json"], []),
    ],
)
def test_only_the_requested_model_passes_a_gate(list_failed_gates, results, params, model, options, failed_gates):
    write_json("p.json", PARAMS)
    before, after = (results([0.9], params, name, model) for name in ("a.jsonl", "b.jsonl"))
    assert list_failed_gates("report", after, *options) == []
    assert list_failed_gates("compare", before, after, *options) == []
    assert list_failed_gates("report", after, "--min-pass-rate", 0.5, *options) == failed_gates
    assert list_failed_gates("compare", before, after, "--max-broken", 0, *options) == failed_gates


def test_stand_in_baseline_fails_a_comparison_gate(list_failed_gates, results):
    paths = results([0.1], model="stand-in"), results([0.1], name="b")
    assert list_failed_gates("compare", *paths, "--max-broken", 0) == ["model"]


@pytest.mark.parametrize("empty_selection", [["empty.jsonl"], ["sessions.jsonl", "--since", "2099-01-01"]])
def test_run_without_sessions_invalidates_the_previous_results(cli, jev, empty_selection):
    jev.answers = {"polite": 0.9}
    run = "run", write_json("p.json", PARAMS), "--out", "out.jsonl", "--sessions"
    gate = "report", "out.jsonl", "--min-pass-rate", 0.5, "--model", "stand-in"
    Path("empty.jsonl").touch()
    assert cli(*run, write_sessions("sessions.jsonl", make_sessions(2))).status == cli(*gate).status == 0
    assert cli(*run, *empty_selection).status == cli(*gate).status == 2
    assert cli(*run, "sessions.jsonl").status == cli(*gate).status == 0
    assert len(jev.requests) == 2


@pytest.mark.parametrize(
    ("error", "expected_reason"),
    [
        (CHANGED_SESSION_ERROR, "the rows are stale: sessions changed after they were judged. Run `kitaru-jev run`"),
        (CHANGED_EXPERIMENT_SESSION_ERROR, "they were judged. Run the experiment again"),
        ("No credit.", "every session is an error"),
    ],
)
def test_rows_gate_names_the_reason_that_no_session_is_judged(cli, results, error, expected_reason):
    path = Path(results(["error"] * 2))
    path.write_text(path.read_text().replace("No credit.", error))
    result = cli("report", path, "--min-pass-rate", 0.4)
    assert result.status == 1
    assert expected_reason in result.err
