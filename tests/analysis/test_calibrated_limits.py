"""Calibrated error limits, tested on new random labels."""

import json
from pathlib import Path

import pytest
from scipy.stats import binomtest
from support import write_json

from kitaru_jev import build_report, load_results
from kitaru_jev.analysis.calibrated_limits import count_cases_to_settle
from kitaru_jev.analysis.label_filter import LabelFilter, LabelledSession

GATE = "--min-pass-rate", 0.1
COLUMNS = "polite,drawn,split,group"


def make_cases(prefix, false_passes=0, failures=30, cells="random,,"):
    """Map ids to a score and label cells: `failures` labelled fail, of which `false_passes` pass, and 30 passes."""
    scores = [0.9] * false_passes + [0.1] * (failures - false_passes) + [0.9] * 30
    return {f"{prefix}{n}": (p, f"{'fail' if n < failures else 'pass'},{cells}") for n, p in enumerate(scores)}


@pytest.fixture
def write_inputs(results, labels):
    def write_files(cases, digest="c1-aaaa0123456789ab"):
        facts = {id_: {"digest": digest} for id_ in cases}
        scores = {id_: score for id_, (score, _) in cases.items() if score is not None}
        return results(scores, metadata=facts), *labels({id_: cells for id_, (_, cells) in cases.items()}, COLUMNS)

    return write_files


@pytest.fixture(autouse=True)
def calibrate(cli, isolated, write_inputs):
    inputs = write_inputs(make_cases("old") | {"member": (0.1, "fail,random,,ticket")})
    assert cli("calibrate", *inputs, "--max-false-pass", 0.1, "--max-false-fail", 0.1, "--out", "gate.json").status == 0


@pytest.fixture
def get_tests(get_report, write_inputs):
    def run_command(cases, *options, **inputs):
        return get_report(*write_inputs(cases, **inputs), "--params", "gate.json", *options)["calibration"]

    return run_command


@pytest.mark.parametrize(
    ("false_passes", "failures", "status"),
    [(0, 29, "confirmed"), (0, 28, "not_yet_testable"), (6, 30, "not_yet_testable"), (7, 30, "contradicted")],
)
def test_status_follows_the_exact_bounds(cli, write_inputs, false_passes, failures, status):
    inputs = *write_inputs(make_cases("new", false_passes, failures)), "--params", "gate.json"
    result = cli("report", *inputs, *GATE, "--json")
    test = result.json["questions"]["polite"]["calibration"]["false_pass"]
    assert (test["status"], test["errors"], test["cases"]) == (status, false_passes, failures)
    assert test["upper_bound"] == pytest.approx(
        binomtest(false_passes, failures, alternative="less").proportion_ci().high
    )
    assert test["lower_bound"] == pytest.approx(
        binomtest(false_passes, failures, alternative="greater").proportion_ci().low
    )
    assert result.status == (status == "contradicted"), result.err
    ungated, expected = cli("report", *inputs, "--html", "page.html"), f"limit 0.1: {status.replace('_', ' ')}."
    assert ungated.status == 0
    assert f"false-pass {expected}" in ungated.out
    assert f"false-pass {expected}" in Path("page.html").read_text()


def test_labels_that_chose_the_thresholds_do_not_confirm_them(get_tests):
    for digest in "c1-aaaa0123456789ab", "c1-aaaa", None:
        tests = get_tests(make_cases("old"), digest=digest)
        assert (tests["false_pass"]["cases"], tests["labels_not_new"]) == (0, 60)
    assert get_tests(make_cases("old"), digest="c1-bbbb0123456789ab")["false_pass"]["status"] == "confirmed"


def test_absent_calibration_labels_are_not_errors(get_tests):
    absent = {id_: (None, cells) for id_, (_, cells) in make_cases("old").items()}
    assert get_tests(absent | make_cases("new"))["false_pass"]["status"] == "confirmed"


def test_absent_and_unjudged_sessions_prevent_a_confirmation(get_tests):
    for score, status in (None, "not_yet_testable"), ("error", "contradicted"):
        test = get_tests(make_cases("new") | {f"lost{n}": (score, "fail,random,,") for n in range(10)})["false_pass"]
        assert (test["status"], test["errors"], test["cases"]) == (status, 10, 40)


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        ("random,,", (), 30),
        (",,", (), 0),
        ("random,,other", (), 1),
        ("random,,ticket", (), 0),
        ("random,test,", (), 0),
        ("random,test,", ("--test",), 30),
    ],
)
def test_only_random_labels_of_new_groups_in_the_split_count(get_tests, cells, options, expected):
    assert get_tests(make_cases("new", cells=cells), *options)["false_pass"]["cases"] == expected


def test_estimate_of_more_labels_uses_the_proportion_of_failures(get_tests):
    # 19 more failures are needed, and about a quarter of the sessions are failures.
    unlabelled = {f"unlabelled{index}": (0.9, ",,,") for index in range(80)}
    assert 70 <= get_tests(make_cases("new", failures=10) | unlabelled)["false_pass"]["more_random_labels_needed"] <= 80
    assert get_tests(make_cases("new", 3, 30) | unlabelled)["false_pass"]["more_random_labels_needed"] is None


def test_estimate_of_more_labels_never_exceeds_the_unlabelled_sessions(cli, get_tests, write_inputs):
    cases = make_cases("new", failures=10) | {f"unlabelled{index}": (0.9, ",,,") for index in range(5)}
    test = get_tests(cases)["false_pass"]
    assert (test["more_random_labels_needed"], test["unlabelled_sessions"]) == (None, 5)
    assert (
        "the 5 remaining sessions cannot settle it" in cli("report", *write_inputs(cases), "--params", "gate.json").out
    )
    result = cli("calibrate", *write_inputs(cases), "--max-false-pass", 0.1, "--max-false-fail", 0.1)
    assert "only 5 sessions left to label" in result.out


def test_cases_to_settle_match_the_binomial_bound():
    assert [count_cases_to_settle(0, cases, 0, 0.05) for cases in (0, 50, 59)] == [59, 9, 0]


def test_record_does_not_cover_edited_thresholds(cli, write_inputs):
    params = json.loads(Path("gate.json").read_text())
    params["questions"]["polite"]["pass_at"] = 0.6
    inputs = *write_inputs(make_cases("new")), "--params", write_json("gate.json", params)
    assert "The thresholds were edited after calibration" in cli("report", *inputs).out
    calibration = cli("report", *inputs, "--json").json["questions"]["polite"]["calibration"]
    assert (calibration["not_covered"], calibration["false_pass"]) == ("thresholds_edited", None)


def test_loaded_results_keep_the_filter(write_inputs):
    path, _, labels = write_inputs(make_cases("new"))
    assert "false-pass limit 0.1: confirmed" in repr(
        build_report(load_results(path, params="gate.json"), labels=labels)
    )


def test_filter_has_no_false_negatives_and_few_false_positives():
    sessions = [LabelledSession(f"s{n}", "c1-aaaa", f"s{n}") for n in range(4000)]
    label_filter = LabelFilter.from_text(LabelFilter.from_sessions(sessions[:1000]).to_text())
    assert all(session in label_filter for session in sessions[:1000])
    assert sum(session._replace(digest=None) in label_filter for session in sessions[1000:]) < 30
    # Params files store filters, so a release must not change the hashing.
    assert LabelFilter.from_sessions(sessions[:1]).to_text() == "AAIABAAIIAIAIgIAQBAAAACQAAAgAAAAgCAA"
