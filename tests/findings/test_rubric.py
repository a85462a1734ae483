from kitaru_jev.findings.rubric import FindingsRubric
from kitaru_jev.testing import make_session
from kitaru_jev.verdicts.rubric import FINDING_UNIT, SESSION_UNIT

RUBRIC = FindingsRubric({"findings": "/findings"})


def build_findings_state(*findings):
    return RUBRIC.build_state(make_session("Audit it.", {"findings": list(findings)}))


def test_list_findings_matches_the_requests():
    state = build_findings_state({"id": "F1", "claim": "It leaks", "severity": "high"}, "It is slow")
    findings = RUBRIC.list_findings(state)
    assert [(finding.fields, finding.questions) for finding in findings] == RUBRIC.build_requests(state)
    assert {finding.id: list(finding.questions) for finding in findings} == {
        "F1": ["genuine", "supported", "severity"],
        "#2": ["genuine", "supported", "duplicate"],
    }


def test_finding_ids_are_unique():
    ids = ["A", "a", "A#1", None, "#4", " two\nlines ", 7, "'", "x" * 99, "x" * 98]
    findings = RUBRIC.list_findings(build_findings_state(*({"id": name, "claim": "c"} for name in ids)))
    truncated = "x" * 60
    expected = ["A#1", "a#2", "A#1#3", "#4", "#4#5", "two lines", "7", "#8", f"{truncated}#9", f"{truncated}#10"]
    assert [finding.id for finding in findings] == expected


def test_finding_id_is_masked():
    secret = "ghp_" + "a1B2c3D4e5F6" * 3
    [finding] = RUBRIC.list_findings(build_findings_state({"id": secret, "claim": "c"}))
    assert "a1B2c3" not in finding.id


def test_per_finding_question_has_the_finding_unit_and_its_metric_has_the_session_unit():
    assert RUBRIC.finding_questions["finding_unique_rate"] == "duplicate"
    assert RUBRIC.get_case_unit("duplicate") == FINDING_UNIT
    assert RUBRIC.get_case_unit("finding_unique_rate") == SESSION_UNIT
    assert RUBRIC.get_question("duplicate").pass_when == "no"
    assert RUBRIC.get_question("finding_unique_rate") is None


def test_calibrated_params_keep_the_thresholds_of_other_questions():
    params = FindingsRubric({"threshold": 0.7}).build_calibrated_params({"supported": {"threshold": 0.4}})
    assert params["threshold"] == {"genuine": 0.7, "supported": 0.4, "duplicate": 0.7, "severity": 0.7}
