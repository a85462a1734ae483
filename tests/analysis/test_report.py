import subprocess
import sys
from pathlib import Path

import pytest
from kitaru.api_models.v1.annotation import InvestigationAnswerCreateRequest
from kitaru.api_models.v1.investigation import InvestigationCreateRequest
from pytest import approx
from support import NOUL, PARAMS, make_sessions, write_json

from kitaru_jev.analysis.gates import GateLimits, ProportionGate
from kitaru_jev.analysis.report import analyze_results
from kitaru_jev.testing import Fault


def get_fraction(rate):
    return rate["count"], rate["total"]


def list_ids(cases):
    return [case.session_id for case in cases]


def test_outcome_counts_sum_to_the_total_and_rates_keep_their_denominators(get_report, results, labels):
    outcomes = [0.9, 0.9, 0.1, 0.1, 0.5, 0.9, 0.9, 0.9, "unavailable", "error"]
    cells = ["pass", "fail", "fail", "pass", "fail", "uncertain", "missing", "", "fail", "pass"]
    report = get_report(results(outcomes), *labels(cells))
    keys = ["correct_passes", "correct_failures", "false_passes", "false_failures", "uncertain", "missing_evidence"]
    keys += ["unlabelled", "held", "unavailable", "errors"]
    assert {key: report[key] for key in keys} == dict.fromkeys(keys, 1)
    assert sum(rate["count"] for rate in report["shares"].values()) == report["attempted"] == 10
    rates = [get_fraction(report[key]) for key in ("coverage", "pass_rate", "false_pass_rate", "false_fail_rate")]
    assert rates == [(7, 10), (5, 10), (1, 4), (1, 3)]
    assert report["sessions"] == {
        "failed": ["s2", "s3"],
        "false_passes": ["s1"],
        "false_failures": ["s3"],
        "held": ["s4"],
        "unavailable": ["s8"],
        "errors": ["s9"],
        "failures_judged_not_applicable": [],
    }
    assert report["forecasts"] == 5
    assert report["brier"] == approx((0.01 + 0.81 + 0.01 + 0.81 + 0.25) / 5)


def test_pass_rate_denominator_includes_held_cases(get_report, results):
    assert get_fraction(get_report(results([0.9] + [0.5] * 99))["pass_rate"]) == (1, 100)


def test_report_lists_the_cases_of_each_outcome(load_questions, load_labels):
    label_source = load_labels(["pass", "fail", "pass", "fail"])
    report = analyze_results(load_questions([0.9, 0.9, 0.1, 0.5, "error"]), label_source, GateLimits(min_pass_rate=0.5))
    [question] = report.questions
    assert {outcome: list_ids(cases) for outcome, cases in question.by_outcome.items() if cases} == {
        "correct_passes": ["s0"],
        "false_passes": ["s1"],
        "false_failures": ["s2"],
        "held": ["s3"],
        "errors": ["s4"],
    }
    assert list_ids(question.list_disagreements()) == ["s1", "s2"]
    assert report.gates == [ProportionGate("polite", "min-pass-rate", False, 2, 5, "applicable", 0.5)]


def test_markdown_output_escapes_session_ids(cli, results):
    result = cli("report", results({"<img src=x>|[a](http://b) @team": 0.1}), "--markdown", "--min-pass-rate", 1)
    assert r"&lt;img src=x&gt;\|\[a\](http\://b) \@team" in result.out
    assert "| FAILED | polite | min-pass-rate |" in result.out


@pytest.mark.slow
def test_cli_imports_analysis_lazily_and_a_file_report_imports_no_client(results):
    script = """
import sys, kitaru_jev.cli.app
print([name for name in sys.modules if "analysis" in name or "scipy" in name])
kitaru_jev.cli.main(sys.argv[1:])
print([name for name in ("scipy", "typesafe_sdk", "kitaru.client", "kitaru_jev.transcript") if name in sys.modules])
"""
    result = subprocess.run([sys.executable, "-c", script, "report", results([0.9])], capture_output=True, text=True)
    imported_at_start, *output, imported_by_report = result.stdout.splitlines()
    assert imported_at_start == "[]"
    assert "1/1 = 100.0%" in "".join(output)
    assert imported_by_report == "[]"


def test_report_merges_server_rows_with_investigation_answers(cli, get_report, kitaru, jev):
    ids, client = kitaru.record_sessions(make_sessions(4)), kitaru.client
    old_params = PARAMS | {"questions": {"polite": NOUL | {"instructions": "Is it kind?"}}}

    def judge_sessions(params, p_yes, *session_ids):
        jev.answers = {"polite": p_yes}
        cli("run", write_json("p.json", params), *session_ids, "--evaluator", kitaru.name, "--force")

    judge_sessions(old_params, 0.1, *ids)
    judge_sessions(PARAMS, 0.1, ids[0])
    judge_sessions(PARAMS, 0.9, *ids[:3])
    jev.faults.append(Fault(403, "<html>"))
    judge_sessions(PARAMS, 0.9, ids[3])
    sessions = [{"session_id": id_, "questions": [{"key": "polite", "question": "Polite?"}]} for id_ in ids]
    agent_id = kitaru.run(client.sessions.get(ids[0])).agent_id
    request = InvestigationCreateRequest(agent_id=agent_id, name=kitaru.name, sessions=sessions)
    investigation = kitaru.run(client.investigations.create(request))
    entries = kitaru.run(client.investigations.list_sessions(investigation.id)).items
    for entry, value in zip(entries, ["Yes", False, "pass", "seemed fine"], strict=True):
        answer = InvestigationAnswerCreateRequest(investigation_session_id=entry.id, question_key="polite", value=value)
        kitaru.run(client.annotations.create(answer))
    Path("labels.csv").write_text(f"session_id,polite\n{ids[2]},fail\n")
    jev.requests.clear()

    assert "Choose with --params" in cli("report", "--agent", kitaru.name).err
    report = get_report("--agent", kitaru.name, "--params", "p.json", "--labels", "labels.csv")
    expected = {"passed": 3, "errors": 1, "correct_passes": 1, "false_passes": 1, "uncertain": 1}
    assert {key: report[key] for key in expected} == expected
    assert report["conflicting_labels"] == {str(ids[2]): ["fail (row 2)", "pass (Kitaru)"]}
    assert report["unreadable_labels"] == [str(ids[3])]
    wordings = "--params", write_json("old.json", old_params), "--after-params", "p.json"
    assert cli("compare", "--agent", kitaru.name, *wordings, "--json").json["questions"]["polite"]["fixed"] == 3
    assert jev.requests == []
