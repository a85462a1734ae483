from pathlib import Path

from pytest import approx

from kitaru_jev.analysis.calibration import ErrorLimits, calibrate_questions
from kitaru_jev.analysis.gates import GateLimits
from kitaru_jev.analysis.label_matching import LabelSource, compute_agreement
from kitaru_jev.analysis.report import analyze_results
from kitaru_jev.labels.csv_file import LabelsFile
from kitaru_jev.labels.parsing import Label

PASS, FAIL = Label("pass", "yes"), Label("fail", "no")


def write_labels(*lines):
    Path("labels.csv").write_text("\n".join(lines))
    return Path("labels.csv")


def test_conflicting_labels_are_uncertain_until_settled(get_report, results):
    lines = "session_id,labeller,settles,polite", "s0,a,,yes", "s0,b,,no", "s1,a,,yes", "s1,B,,pass"
    disputed = get_report(results([0.99] * 2), "--labels", write_labels(*lines))
    assert disputed["uncertain"] == 1
    assert (disputed["agreement"]["count"], disputed["agreement"]["total"]) == (1, 2)
    settled = get_report(results([0.99] * 2), "--labels", write_labels(*lines, "s0,a,yes,no"))
    assert (settled["uncertain"], settled["false_passes"]) == (0, 1)
    assert settled["agreement"] == disputed["agreement"]


def test_disputed_label_helps_no_gate_or_threshold(load_questions):
    questions = load_questions([0.9] * 5 + [0.01] * 40 + [0.99] * 40)
    first = [f"s{n},a,{'fail' if n < 45 else 'pass'}" for n in range(85)]
    path = write_labels("session_id,labeller,polite", *first, *(f"s{n},b,pass" for n in range(6)))
    label_source = LabelSource([LabelsFile.read(path, ["polite"])])
    gate = analyze_results(questions, label_source, GateLimits(min_coverage=0.5, max_false_pass=0.1)).gates[-1]
    assert not gate.passed
    assert (gate.errors, gate.total) == (5, 44)
    pass_side = calibrate_questions(questions, label_source, ErrorLimits(0.1, 0.2)).questions[0].pass_side
    assert (pass_side.threshold, pass_side.cases) == (0.91, 39)


def test_kappa_of_two_labellers_is_cohens():
    table = {(PASS, PASS): 20, (PASS, FAIL): 5, (FAIL, PASS): 10, (FAIL, FAIL): 15}
    cases = [{"a": a, "b": b} for (a, b), count in table.items() for _ in range(count)]
    agreement = compute_agreement([*cases, {"a": PASS}])
    assert (agreement.count, agreement.total) == (35, 50)
    assert agreement.kappa == approx(0.4)


def test_kappa_is_undefined_if_all_labels_are_equivalent():
    assert compute_agreement([{"a": PASS, "b": Label("pass")}]).kappa is None
