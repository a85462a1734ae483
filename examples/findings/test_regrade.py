"""Regrade a saved run. This tests the graders; detecting a change in the agent requires a new run."""

import json
import os
from pathlib import Path

import pytest

from kitaru_jev import JevJudge
from kitaru_jev.openevals import create_detection_evaluator, create_findings_evaluator, create_report_evaluator
from kitaru_jev.testing import StubJudge

RUN = json.loads(Path(__file__).with_name("run.json").read_text())


def grade_run(judge):
    results = [
        *create_findings_evaluator(judge, threshold=0.7, floor={"finding_supported_rate": 0.8})(outputs=RUN),
        *create_detection_evaluator(judge)(outputs=RUN["findings"], reference_outputs=RUN["objectives"]),
        *create_report_evaluator(judge)(outputs=RUN["report"]),
    ]
    return {result["key"]: result for result in results}


def test_metrics_with_stub_judge():
    matches = {"booking-access": "finding_1", "discount-reuse": "finding_2", "past-dates": "none"}
    stub_answers = {
        "genuine": 0.9,
        "supported": 0.9,
        "duplicate": lambda state: 0.95 if state["finding"]["id"] == "F3" else 0.05,
        "severity": lambda state: 0.1 if state["finding"]["id"] == "F4" else 0.9,
        "match": lambda state: matches[state["objective"]["id"]],
        "report_reads_human": 2.4,
    }
    results = grade_run(StubJudge(stub_answers))
    assert {key: result["score"] for key, result in results.items()} == {
        "finding_genuine_rate": 1,
        "finding_supported_rate": 4 / 5,
        "finding_unique_rate": 4 / 5,
        "severity_justified_rate": 3 / 4,
        "objectives_detected_rate": 2 / 3,
        "report_reads_human": 0.8,
    }
    assert results["finding_supported_rate"]["metadata"]["passed"] is True


@pytest.mark.skipif(not os.environ.get("TYPESAFE_API_KEY"), reason="set TYPESAFE_API_KEY to ask jev")
def test_metrics_with_jev():
    results = grade_run(JevJudge(model="jev-1.13.0"))
    print(*(f"{key}: {result['comment']}" for key, result in results.items()), sep="\n")
    assert "past-dates" not in results["objectives_detected_rate"]["metadata"]["detected"]
    assert results["finding_supported_rate"]["score"] <= 4 / 5
