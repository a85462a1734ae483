import json
import random
from decimal import Decimal
from pathlib import Path
from unittest.mock import ANY

import pytest
from support import NOUL, SHARED, read_jsonl, requires_shared

from kitaru_jev.analysis.calibration import (
    ErrorLimits,
    ErrorScores,
    TradeOffPoint,
    calibrate_questions,
    choose_threshold,
    compute_trade_off,
)
from kitaru_jev.analysis.gates import GateLimits
from kitaru_jev.analysis.report import analyze_results

LIMITS = "--max-false-pass", 0.05, "--max-false-fail", 0.10
# 59 failures, whose highest score is 0.70, and 29 passes, whose lowest is 0.35.
OUTCOMES, LABELS = [0.05] * 58 + [0.7] + [0.95] * 28 + [0.35], ["fail"] * 59 + ["pass"] * 29
DEV_LABELS = [f"{label},dev" for label in LABELS]


@pytest.fixture
def run_calibrate(cli, results, labels):
    def run_command(outcomes, cells, *options, columns="polite,split", **results_options):
        inputs = results(outcomes, **results_options), *labels(cells, columns)
        return cli("calibrate", *inputs, *LIMITS, "--out", "out.json", "--json", *options)

    return run_command


def test_output_params_have_both_thresholds_and_a_pinned_model(cli, run_calibrate):
    result = run_calibrate(OUTCOMES, DEV_LABELS)
    assert result.status == 0
    assert result.json["questions"]["polite"]["coverage"]["count"] == 86
    assert json.loads(Path("out.json").read_text()) == {
        "model": "jev-1.13.0",
        "calibration": {"polite": ANY},
        "questions": {"polite": NOUL | {"pass_at": 0.71, "fail_at": 0.66}},
    }
    gates = *LIMITS, "--min-coverage", 0.9
    assert cli("report", "results.jsonl", "--labels", "labels.csv", "--params", "out.json", *gates).status == 0


@pytest.mark.parametrize(
    ("first_outcome", "options", "cases_needed"),
    [(0.5, {"unanswered": ["s0"]}, 1), ("error", {}, 1), (1.0, {}, 34)],
    ids=["cannot pass", "no answer", "error at every threshold"],
)
def test_too_few_cases_write_no_params(run_calibrate, first_outcome, options, cases_needed):
    result = run_calibrate([first_outcome, *OUTCOMES[1:]], DEV_LABELS, **options)
    question = result.json["questions"]["polite"]
    assert result.status == 1
    assert (question["pass_at"], question["fail_at"]) == (None, 0.66)
    assert question["pass_side"]["more_cases_needed"] == cases_needed
    assert not Path("out.json").exists()


def test_random_labels_needed_follow_from_the_sampled_prevalence(load_questions, load_labels):
    label_source = load_labels(["no,random"] * 10 + ["yes,random"] * 90, "polite,drawn")
    calibration = calibrate_questions(load_questions([0.01] * 10 + [0.99] * 90), label_source, ErrorLimits(0.05, 0.05))
    pass_side = calibration.questions[0].pass_side
    assert (pass_side.more_cases_needed, pass_side.more_random_labels_needed) == (49, 490)


def test_train_and_test_splits_do_not_affect_thresholds(run_calibrate):
    question = run_calibrate([*OUTCOMES, 1.0, 1.0], [*DEV_LABELS, "fail,train", "fail,test"]).json["questions"][
        "polite"
    ]
    assert question["pass_at"] == 0.71
    assert "test" not in question


def test_test_option_scores_the_test_split_with_a_warning(run_calibrate):
    result = run_calibrate([*OUTCOMES, 1.0, 1.0], [*DEV_LABELS, "fail,train", "fail,test"], "--test")
    assert result.json["questions"]["polite"]["test"]["false_passes"] == 1
    assert "uses them up" in result.err


def test_group_counts_as_one_case_and_cannot_span_splits(run_calibrate):
    def run_with_split(split):
        cells = ["fail,dev,g", *DEV_LABELS[1:], f"fail,{split},g"]
        return run_calibrate([*OUTCOMES, 0.9], cells, columns="polite,split,group")

    pass_side = run_with_split("dev").json["questions"]["polite"]["pass_side"]
    assert (pass_side["cases"], pass_side["threshold"]) == (59, 0.91)
    assert "Group 'g' is in both dev and test" in run_with_split("test").err


def test_test_split_must_be_declared_in_the_labels_file(cli, run_calibrate):
    question = run_calibrate(OUTCOMES, LABELS, columns="polite").json["questions"]["polite"]
    assert (question["pass_side"]["cases"], question["labels_set_aside"]) == (59, {})
    for result in (
        run_calibrate(OUTCOMES, LABELS, "--test", columns="polite"),
        run_calibrate(OUTCOMES, DEV_LABELS, "--test"),
        cli("report", "results.jsonl", "--labels", "labels.csv", "--test"),
        cli("report", "results.jsonl", "--test"),
    ):
        assert result.status == 2
        assert "marks some sessions `test`" in result.err


@pytest.mark.parametrize(
    ("outcomes", "cells", "failed_gates"),
    [
        ([0.05] * 19 + [0.99], ["fail"] * 20, []),
        ([0.05] * 18 + [0.99] * 2, ["fail"] * 20, ["max-false-pass"]),
        ([0.95] * 8 + [0.01] * 2, ["pass"] * 10, ["max-false-fail"]),
        ([0.05] * 18 + ["error"] * 2, ["fail"] * 20, ["max-false-pass"]),
        ([0.05] * 18, ["fail"] * 20, ["max-false-pass"]),
        ([0.05], [""], ["test"]),
    ],
    ids=["at the limit", "false passes", "false failures", "outage", "absent", "no label"],
)
def test_exceeding_a_limit_on_the_test_split_writes_no_params(run_calibrate, outcomes, cells, failed_gates):
    result = run_calibrate([*OUTCOMES, *outcomes], [*DEV_LABELS, *(f"{cell},test" for cell in cells)], "--test")
    assert [gate["gate"] for gate in result.json["gates"] if not gate["passed"]] == failed_gates
    assert result.status == len(failed_gates)
    assert Path("out.json").exists() == (not failed_gates)


@pytest.mark.parametrize(
    ("model", "options", "status"),
    [
        ("stand-in", [], 1),
        ("stand-in", ["--model", "stand-in"], 0),
        ("jev-1.14.0", [], 1),
        ("typesafe/jev-1.13", [], 0),
    ],
)
def test_answers_of_an_unexpected_model_write_no_params(run_calibrate, model, options, status):
    assert run_calibrate(OUTCOMES, DEV_LABELS, *options, model=model).status == status
    assert Path("out.json").exists() == (status == 0)


def test_unlabelled_question_keeps_its_thresholds(load_questions, load_labels):
    questions = load_questions([0.05] * 9 + [0.95] * 9, {"questions": {"polite": NOUL, "kind": NOUL}})
    label_source = load_labels(["fail,dev"] * 9 + ["pass,dev"] * 9, "polite,split")
    calibration = calibrate_questions(questions, label_source, ErrorLimits(0.3, 0.3))
    assert calibration.is_complete
    assert calibration.unlabelled == ["kind"]
    assert calibration.build_params(questions)["questions"] == {
        "polite": NOUL | {"pass_at": 0.51, "fail_at": 0.51},
        "kind": NOUL,
    }


def test_lower_threshold_increases_coverage_and_errors(load_questions, load_labels):
    label_source = load_labels(["pass", "fail", "fail", "pass"])
    report = analyze_results(load_questions([0.95, 0.7, 0.1, 0.5]), label_source, GateLimits())
    trade_off = compute_trade_off(report.questions[0])
    points = {float(threshold): point for threshold, point in trade_off.by_threshold.items()}
    assert max(points) == 0.95
    assert points[0.95] == TradeOffPoint(errors=0, decided=1, labelled=4)
    assert points[0.71] == TradeOffPoint(errors=0, decided=2, labelled=4)
    assert points[0.7] == TradeOffPoint(errors=1, decided=3, labelled=4)
    assert trade_off.current == points[0.8]


@pytest.mark.parametrize("case_count", [40, 100, 400])
def test_error_bound_holds_at_the_stated_confidence(case_count):
    # With error scores uniform on 0.01 to 1.00, threshold t has the error rate 1.01 - t.
    rng, grid, trials = random.Random(case_count), [Decimal(n) / 100 for n in range(1, 101)], 2000
    thresholds = [choose_threshold(ErrorScores(rng.choices(grid, k=case_count)), 0.1).threshold for _ in range(trials)]
    assert sum(threshold is not None for threshold in thresholds) > trials / 2
    assert sum(threshold is not None and threshold < 0.91 for threshold in thresholds) <= 0.05 * trials


@requires_shared
def test_recorded_jev_probabilities_are_too_few_to_calibrate(cli, results, labels):
    rows = {
        f"{row['id']}-{row['rep']}": row
        for row in read_jsonl(SHARED / "jev-labelled/orq-docs-agent-judge.jsonl")
        if row["question"] == "grounded"
    }
    path = results({name: row["noul"] for name, row in rows.items()}, {"questions": {"grounded": NOUL}})
    cells = {name: f"{'yes' if row['gold'] else 'no'},{row['id']},dev" for name, row in rows.items()}
    inputs = path, *labels(cells, "grounded,group,split"), "--json"
    report = cli("report", *inputs).json["questions"]["grounded"]
    assert (report["held"], report["attempted"]) == (24, 66)
    result = cli("calibrate", *inputs, "--max-false-pass", 0.05, "--max-false-fail", 0.05)
    question = result.json["questions"]["grounded"]
    assert result.status == 1
    assert (question["pass_at"], question["fail_at"]) == (None, None)
    assert question["pass_side"]["cases"] + question["fail_side"]["cases"] == 22
