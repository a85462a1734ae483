"""A row whose details cannot be decoded never gets a more favourable verdict from a new threshold."""

import pytest
from support import NOUL, PARAMS, read_jsonl, write_json, write_jsonl

CORRUPTIONS = {
    "unknown part": lambda row: row | {"explanation": row["explanation"] + " · unknown part"},
    "invalid details": lambda row: row | {"details": {"hold_reason": "unknown"}},
}


def write_params(**thresholds):
    return "--params", write_json("p.json", PARAMS | {"questions": {"polite": NOUL | thresholds}})


@pytest.fixture(params=CORRUPTIONS)
def corrupt_rows(request):
    def rewrite_file(path, session_ids=("s0",)):
        corrupt_row = CORRUPTIONS[request.param]
        return write_jsonl(path, [corrupt_row(r) if r["session_id"] in session_ids else r for r in read_jsonl(path)])

    return rewrite_file


@pytest.mark.parametrize("thresholds", [{}, {"pass_at": 0.6}])
def test_reworded_hold_reason_does_not_pass_a_gate(list_failed_gates, results, thresholds):
    [row] = read_jsonl(results([0.99], unanswered=["s0"]))
    assert "is missing" in row["explanation"]
    path = write_jsonl("r.jsonl", [row | {"explanation": row["explanation"].replace("is missing", "is null")}])
    assert list_failed_gates("report", path, *write_params(**thresholds), "--min-pass-rate", 1) == ["min-pass-rate"]


def test_lower_threshold_does_not_pass_an_undecodable_row(list_failed_gates, results, corrupt_rows):
    path, options = results([0.7]), (*write_params(pass_at=0.6), "--min-pass-rate", 1)
    assert list_failed_gates("report", path, *options) == []
    assert list_failed_gates("report", corrupt_rows(path), *options) == ["min-pass-rate"]


@pytest.mark.parametrize(
    ("score", "thresholds", "status"),
    [
        (0.85, {}, "passed"),
        (0.85, {"pass_at": 0.9}, "held"),
        (0.3, {"fail_at": 0.6}, "held"),
        (0.15, {}, "failed"),
        (0.15, {"fail_at": 0.95}, "failed"),
    ],
)
def test_undecodable_row_keeps_its_verdict_unless_it_loses_a_pass(
    get_report, results, corrupt_rows, score, thresholds, status
):
    assert get_report(corrupt_rows(results([score])), *write_params(**thresholds))[status] == 1


def test_calibrated_thresholds_do_not_pass_an_undecodable_row(cli, list_failed_gates, results, labels, corrupt_rows):
    path = corrupt_rows(results([0.7] * 10 + [0.05] * 10))
    options = *labels(["pass"] * 10 + ["fail"] * 10), "--max-false-pass", 0.3, "--max-false-fail", 0.3
    question = cli("calibrate", path, *options, "--out", "new.json", "--json").json["questions"]["polite"]
    assert question["pass_at"] == 0.51
    assert question["coverage"]["count"] == 19
    assert list_failed_gates("report", path, "--params", "new.json", "--min-pass-rate", 0.5) == ["min-pass-rate"]


def test_undecodable_false_failure_is_an_error_at_every_calibrated_threshold(cli, results, labels, corrupt_rows):
    path = results([0.15] + [0.95] * 9)
    command = "calibrate", path, *labels(["pass"] * 10), "--max-false-pass", 0.3, "--max-false-fail", 0.3, "--json"
    assert cli(*command).json["questions"]["polite"]["fail_at"] == 0.86
    corrupt_rows(path)
    fail_side = cli(*command).json["questions"]["polite"]["fail_side"]
    assert (fail_side["threshold"], fail_side["errors"]) == (None, 1)
