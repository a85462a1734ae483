"""Labels, reports, gates and calibration on findings."""

import csv
import random
import uuid
from pathlib import Path

import pytest
import yaml
from support import NOUL, ROOT, read_jsonl, write_json, write_jsonl, write_sessions

from kitaru_jev import InputError
from kitaru_jev.analysis.calibration import ErrorLimits, calibrate_questions
from kitaru_jev.analysis.comparison import compare_runs
from kitaru_jev.analysis.label_matching import LabelSource
from kitaru_jev.analysis.results.grouping import RowFilter
from kitaru_jev.analysis.results.loading import ResultsFile, load_results_files
from kitaru_jev.analysis.results.model import Case, QuestionResults
from kitaru_jev.findings.rubric import FindingsRubric
from kitaru_jev.labels.csv_file import LabelsFile
from kitaru_jev.openevals import create_findings_evaluator
from kitaru_jev.testing import StubJudge, make_session

PARAMS = {"model": "jev-1.13.0", "findings": "/findings"}
RUBRIC = FindingsRubric(PARAMS)
QUESTION_NAMES = ["genuine", "supported", "duplicate", "severity"]
# With no errors, 9 sessions per side meet these limits.
LIMITS = "--max-false-pass", 0.3, "--max-false-fail", 0.3
INPUTS = "results.jsonl", "--labels", "labels.csv"
RELEASED = ROOT / "tests/released/0.1.0"


def get_scripted_answer(state, name, question):
    """Each finding contains the stand-in's answers, keyed by question name."""
    return state["finding"].get(name, 0.01 if name == "duplicate" else 0.99)


def make_id(number):
    return str(uuid.UUID(int=number))


def make_findings(*probabilities):
    return [{"id": f"F{n}", "claim": f"Claim {n}", "genuine": p} for n, p in enumerate(probabilities, 1)]


def make_audit_sessions(findings_by_session):
    return [
        make_session("Audit", {"findings": findings, "evidence": {}}, id=make_id(n))
        for n, findings in enumerate(findings_by_session, 1)
    ]


def write_labels(rows, columns=("genuine",)):
    with Path("labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("session_id", "finding", *columns), *((make_id(n), *cells) for n, *cells in rows)])


def label_all_sessions(session_count, *answers, **options):
    rows = [(s, f"F{n}", answer) for s in range(1, session_count + 1) for n, answer in enumerate(answers, 1)]
    write_labels(rows, **options)


@pytest.fixture
def judge_findings(cli, jev):
    jev.answers, jev.model = get_scripted_answer, "jev-1.13.0"

    def run_command(findings_by_session, **params):
        sessions = write_sessions("s.jsonl", make_audit_sessions(findings_by_session))
        return cli("run", write_json("params.json", PARAMS | params), "--sessions", sessions, "--out", "results.jsonl")

    return run_command


def test_finding_results_follow_their_metrics_and_are_not_compared(judge_findings):
    judge_findings([make_findings(0.9, 0.1)], floor=0.5)
    questions = load_results_files([ResultsFile(Path("results.jsonl"))], RowFilter())
    assert [results.name for results in questions] == [*RUBRIC.row_names, *QUESTION_NAMES]
    assert [results.unit.noun for results in questions] == ["session"] * 4 + ["finding"] * 4
    assert [question.name for question in compare_runs(questions, questions).questions] == RUBRIC.row_names


def test_report_scores_each_question_against_finding_labels(cli, judge_findings):
    judge_findings([make_findings(0.9, 0.9, 0.3), make_findings(0.2, 0.8)])
    first_session = [(1, "F1", "yes"), (1, "f2", "no"), (1, "F3", "yes")]
    write_labels([*first_session, (2, "F1", "no"), (2, "F2", "yes"), (2, "F9", "no")])
    assert "genuine" not in cli("report", "results.jsonl", "--json").json["questions"]
    questions = cli("report", *INPUTS, "--json", "--html", "page.html").json["questions"]
    assert list(questions) == [*RUBRIC.row_names, *QUESTION_NAMES]
    genuine = questions["genuine"]
    assert (genuine["false_pass_rate"]["count"], genuine["false_pass_rate"]["total"]) == (1, 2)
    assert (genuine["false_fail_rate"]["count"], genuine["false_fail_rate"]["total"]) == (1, 3)
    assert genuine["brier"] == pytest.approx((0.01 + 0.81 + 0.49 + 0.04 + 0.04) / 5)
    assert genuine["findings"]["false_passes"] == [{"session_id": make_id(1), "finding": "F2"}]
    assert genuine["unmatched_labels"] == [f"{make_id(2)}, finding F9"]
    assert (questions["duplicate"]["not_applicable"], questions["severity"]["not_applicable"]) == (2, 5)
    assert "p(yes) 0.9 to 1, labelled yes: 1/2" in Path("page.html").read_text()


def test_findings_have_no_true_failure_rate_and_no_slices(cli, judge_findings):
    judge_findings([make_findings(0.9, 0.1)] * 3)
    rows = [(n, finding, answer, "random") for n in (1, 2, 3) for finding, answer in (("F1", "yes"), ("F2", "no"))]
    write_labels(rows, ("genuine", "drawn"))
    assert cli("report", *INPUTS, "--json").json["questions"]["genuine"]["true_failure_rate"] is None
    questions = cli("report", *INPUTS, "--by", "day", "--json", "--html", "page.html").json["questions"]
    assert [name for name, question in questions.items() if question.get("by")] == RUBRIC.row_names
    assert cli("report", *INPUTS, "--by", "day", "--question", "genuine").status == 2


def test_session_label_does_not_apply_to_its_findings(cli, judge_findings):
    judge_findings([make_findings(0.9)], floor=0.5)
    write_labels([(1, "", "no", "", "high"), (1, "F1", "", "", "")], ("genuine", "other", "severity"))
    genuine = cli("report", *INPUTS, "--json").json["questions"]["genuine"]
    assert (genuine["unlabelled"], genuine["unmatched_labels"]) == (1, [make_id(1)])


def test_finding_label_does_not_apply_to_its_session(cli, results):
    results({make_id(1): 0.9}, {"questions": {"genuine": NOUL}})
    write_labels([(1, "F1", "no")])
    genuine = cli("report", *INPUTS, "--json").json["questions"]["genuine"]
    assert (genuine["false_passes"], genuine["unmatched_labels"]) == (0, [f"{make_id(1)}, finding F1"])


def test_calibrated_thresholds_give_the_same_verdicts_on_every_route(cli, judge_findings):
    findings_by_session = [make_findings((3 + n % 3) / 10, (1 + n % 2) / 10) for n in range(10)]
    judge_findings(findings_by_session, threshold=0.7, floor={"finding_genuine_rate": 0.5})
    label_all_sessions(10, "yes", "no")
    genuine = cli("calibrate", *INPUTS, *LIMITS, "--out", "new.yaml", "--json").json["questions"]["genuine"]
    thresholds = yaml.safe_load(Path("new.yaml").read_text())["threshold"]
    assert (genuine["pass_side"]["threshold"], genuine["fail_side"]["threshold"]) == (0.21, 0.3)
    assert thresholds == {"genuine": 0.26, "supported": 0.7, "duplicate": 0.7, "severity": 0.7}
    assert (genuine["dev"]["passed"], genuine["dev"]["failed"], genuine["pass_side"]["cases"]) == (10, 10, 10)

    cli("run", "new.yaml", "--sessions", "s.jsonl", "--out", "new.jsonl")
    for path in ("results.jsonl", "new.jsonl"):  # rows are written in completion order
        write_jsonl(path, sorted(read_jsonl(path), key=lambda row: row["session_id"]))
    recomputed, rejudged = (
        cli("report", *source, "--labels", "labels.csv", "--json").json["questions"]
        for source in (["results.jsonl", "--params", "new.yaml"], ["new.jsonl", "--params", "new.yaml"])
    )
    assert recomputed == rejudged
    predicted_failures = genuine["dev"]["findings"]["failed"]
    assert sorted(predicted_failures, key=str) == sorted(rejudged["genuine"]["findings"]["failed"], key=str)
    assert rejudged["finding_genuine_rate"]["passed"] == 10
    assert cli("report", "results.jsonl", "--json").json["questions"]["finding_genuine_rate"]["failed"] == 10
    metric = create_findings_evaluator(StubJudge(get_scripted_answer), thresholds)(outputs=findings_by_session[0])[0]
    assert (metric["score"], metric["metadata"]["threshold"]) == (0.5, 0.26)
    assert "differ in thresholds" in cli("report", "results.jsonl", "new.jsonl").err


@pytest.mark.parametrize(("old", "new"), [(" accepted at ", " kept at "), ("0.5]]", "0.5]"), ("0.5]]", "0.95]]")])
def test_lower_threshold_accepts_no_finding_of_an_undecodable_row(cli, list_failed_gates, judge_findings, old, new):
    judge_findings([make_findings(0.9, 0.5)], floor={"finding_genuine_rate": 1})
    params = write_json("low.json", PARAMS | {"threshold": 0.4, "floor": {"finding_genuine_rate": 1}})
    gate = "report", "results.jsonl", "--params", params, "--min-pass-rate", 1
    assert list_failed_gates(*gate) == []
    rows = read_jsonl("results.jsonl")
    [row] = [row for row in rows if row["name"] == "finding_genuine_rate"]
    assert old in row["explanation"]
    row["explanation"] = row["explanation"].replace(old, new)
    del row["details"]
    write_jsonl("results.jsonl", rows)
    # Exit status 2 means that the row has no findings left to count under another threshold.
    assert cli(*gate).status in (1, 2)
    assert list_failed_gates("report", "results.jsonl", "--min-pass-rate", 1) == ["min-pass-rate"]


def test_calibration_counts_sessions_and_not_findings(cli, judge_findings):
    judge_findings([make_findings(*[0.99, 0.01] * 10)] * 2)
    label_all_sessions(2, *["yes", "no"] * 10)
    result = cli("calibrate", *INPUTS, *LIMITS, "--out", "new.yaml", "--json")
    pass_side = result.json["questions"]["genuine"]["pass_side"]
    assert result.status == 1
    assert (pass_side["errors"], pass_side["cases"], pass_side["more_cases_needed"]) == (0, 2, 7)
    assert not Path("new.yaml").exists()


def test_incompatible_limits_write_no_params(cli, judge_findings):
    judge_findings([make_findings(0.6, 0.6)] * 10)
    label_all_sessions(10, "yes", "no")
    result = cli("calibrate", *INPUTS, *LIMITS, "--out", "new.yaml")
    assert result.status == 1
    assert "No threshold" in result.out
    assert not Path("new.yaml").exists()


@pytest.mark.slow
def test_error_bounds_hold_when_findings_are_correlated_within_sessions():
    rng, false_pass_violations, false_fail_violations, calibrated_count = random.Random(3), 0, 0, 0
    rows = [["session_id", "finding", "genuine"]]
    rows += [[str(s), str(n), "yes" if n % 2 else "no"] for s in range(60) for n in range(4)]
    label_source = LabelSource([LabelsFile(Path("labels.csv"), ["genuine"], rows)])
    for _ in range(200):
        # Scores are uniform on 0.00 to 0.54 for "no" and 0.46 to 1.00 for "yes", and identical within a session.
        scores = [(rng.randrange(55) / 100, rng.randrange(46, 101) / 100) for _ in range(60)]
        cases = [
            Case(str(s), "failed", pair[n % 2], can_pass=True, can_fail=True, finding=str(n))
            for s, pair in enumerate(scores)
            for n in range(4)
        ]
        results = QuestionResults("genuine", RUBRIC, None, cases)
        [calibration] = calibrate_questions([results], label_source, ErrorLimits(0.2, 0.2)).questions
        calibrated_count += calibration.threshold is not None
        false_pass_violations += (55 - round(100 * calibration.pass_side.threshold)) / 55 > 0.2
        false_fail_violations += (round(100 * calibration.fail_side.threshold) - 46) / 55 > 0.2
    assert false_pass_violations <= 10
    assert false_fail_violations <= 10
    assert calibrated_count > 100


def test_finding_with_only_missing_evidence_is_rejected_at_any_threshold(cli, judge_findings):
    unsupported = {"id": "F1", "claim": "It leaks", "evidence_ids": ["E9"]}
    judge_findings([[unsupported, make_findings(0.9, 0.4)[1]]] * 10)
    params = write_json("zero.json", PARAMS | {"threshold": {"supported": 0}})
    output = cli("show", "results.jsonl", "--params", params, "--limit", 1, "--sessions", "s.jsonl").out
    assert "finding F1: It leaks\n    rejected: supported  all the evidence that it cites is missing" in output
    assert "rejected: genuine  p(yes)=0.40 is below 0.80" in output
    [session] = cli("show", "results.jsonl", "--question", "genuine", "--limit", 1, "--json").json["sessions"]
    assert [(entry["finding"], entry["question"]) for entry in session["findings"]] == [("F2", "genuine")]
    label_all_sessions(10, "yes", "uncertain", columns=("supported",))
    fail_side = cli("calibrate", *INPUTS, *LIMITS, "--json").json["questions"]["supported"]["fail_side"]
    assert (fail_side["threshold"], fail_side["errors"]) == (None, 10)


def test_counting_findings_makes_no_gate_easier(list_failed_gates, judge_findings):
    judge_findings([make_findings(*[0.99, 0.01] * 3)] * 12)
    label_all_sessions(10, *["yes", "no"] * 3)
    gate = "report", *INPUTS, "--question", "genuine", "--min-coverage", 0.9, *LIMITS
    assert list_failed_gates(*gate) == []
    # Without a floor, no session has a verdict, even though its findings do.
    assert list_failed_gates(*gate, "--min-pass-rate", 0.1) == ["rows"]
    assert list_failed_gates("report", *INPUTS, "--min-coverage", 0.1) == ["rows"]
    rows = read_jsonl("results.jsonl")
    # Two errors leave 10 of 12 sessions decided, although 60 of 62 cases are.
    for numbers, failed_gates in (([1], ["max-false-pass", "max-false-fail"]), ([11, 12], ["min-coverage"])):
        ids = list(map(make_id, numbers))
        errors = [{"session_id": session_id, "error": "HTTP 503"} for session_id in ids]
        write_jsonl("results.jsonl", [row for row in rows if row["session_id"] not in ids] + errors)
        assert list_failed_gates(*gate) == failed_gates


def test_rows_of_release_0_1_0_cannot_take_a_new_threshold(cli):
    path = RELEASED / "findings-results.jsonl"
    write_labels([(9, "F1", "yes")])
    assert "release 0.1.0 did not store" in cli("calibrate", path, "--labels", "labels.csv", *LIMITS).err
    assert cli("report", path, "--labels", "labels.csv", "--json").json["questions"]["genuine"]["unavailable"] == 1
    params = yaml.safe_load((RELEASED / "findings.yaml").read_text())
    for threshold, status in ((0.7, 0), (0.2, 2)):
        assert (
            cli("report", path, "--params", write_json("new.json", params | {"threshold": threshold})).status == status
        )


def test_threshold_for_an_unknown_question_is_refused():
    with pytest.raises(InputError, match="'finding_genuine_rate'"):
        create_findings_evaluator(StubJudge(), {"finding_genuine_rate": 0.5})


def test_server_stores_the_probabilities_of_500_findings(cli, kitaru, judge_findings):
    findings = make_findings(*(n % 100 / 100 for n in range(500)))
    findings[0]["id"] = 'odd · "id"\x01'
    [session_id] = kitaru.record_sessions(make_audit_sessions([findings]))
    params = write_json("params.json", PARAMS | {"threshold": {"genuine": 0.25}})
    assert cli("run", params, "--agent", kitaru.name).status == 0
    rows = kitaru.list_rows([session_id])
    assert sorted(row.name for row in rows) == sorted(RUBRIC.row_names)
    assert max(len(row.explanation) for row in rows) < 16 * 500
    genuine = cli("report", "--agent", kitaru.name, "--question", "genuine", "--json").json["questions"]["genuine"]
    assert (genuine["passed"], genuine["failed"]) == (375, 125)
    assert genuine["mean"]["value"] == pytest.approx(0.495)


def test_ranking_groups_findings_by_session(cli, jev, judge_findings):
    judge_findings([make_findings(0.9, 0.1)] * 4)
    Path("results.jsonl").rename("strict.jsonl")
    jev.answers = {"genuine": 0.9}
    judge_findings([make_findings(0.9, 0.1)] * 4)
    Path("results.jsonl").rename("lenient.jsonl")
    Path("strict.jsonl").rename("results.jsonl")
    label_all_sessions(4, "yes", "no")
    genuine = cli("compare", "lenient.jsonl", *INPUTS, "--json", "--html", "r.html").json["questions"]["genuine"]
    assert [(e["results"], e["false_passes"]) for e in genuine["ranking"]] == [
        ("results.jsonl", 0),
        ("lenient.jsonl", 4),
    ]
    assert genuine["groups"] == 4
    assert "8 dev labels in 4 groups" in Path("r.html").read_text()
