"""The serializers return plain JSON data. tests/test_json_snapshots.py covers their keys and values."""

import json

import pytest
from support import ROOT

from kitaru_jev import build_report, calibrate_thresholds, compare_results, load_results

DIRECTORY = ROOT / "tests/released/0.2"


@pytest.mark.parametrize("prefix", ["", "findings-"])
def test_serialized_results_contain_only_builtin_json_types(prefix):
    results, labels = load_results(DIRECTORY / f"{prefix}results.jsonl"), DIRECTORY / f"{prefix}labels.csv"
    for analysis in (
        build_report(results, labels=labels, by="day"),
        calibrate_thresholds(results, labels=labels, max_false_pass=0.5, max_false_fail=0.5),
        compare_results(results, results),
    ):
        data = analysis.to_dict()
        assert repr(data) == repr(json.loads(json.dumps(data)))  # `repr`, because a Counter equals a dict
