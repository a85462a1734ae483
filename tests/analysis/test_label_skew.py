"""Labels that were selected by verdict, in a file that does not say so."""

import random

import pytest
from scipy.stats import hypergeom

from kitaru_jev.analysis.label_skew import Sample, compute_hypergeometric_tail, find_skews
from kitaru_jev.analysis.results.model import Case
from kitaru_jev.labels.splits import Splits

GATE = "--max-false-pass", 0.2, "--min-coverage", 0.8
LIMITS = "--max-false-pass", 0.2, "--max-false-fail", 0.2
# jev fails every fifth session.
OUTCOMES = [0.05 if index % 5 == 0 else 0.95 for index in range(300)]
FAILURES = {f"s{index}": "fail" for index in range(100, 300, 5)}
PASSES = {f"s{index}": "pass" for index in range(100, 300) if index % 5}
SAMPLE = {f"s{index}": "pass" if index % 5 else "fail" for index in range(100)}


def mark_drawn(cells, drawn):
    return {session_id: f"{cell},{drawn}" for session_id, cell in cells.items()}


@pytest.mark.parametrize(
    ("cells", "counted"),
    [
        (FAILURES, 0),
        (PASSES, 0),
        (SAMPLE | FAILURES, 0),
        (mark_drawn(FAILURES, "random"), 0),
        (mark_drawn(SAMPLE, "random") | FAILURES, 100),
    ],
    ids=["failures", "passes", "sample and failures", "draw from failures", "draw and failures"],
)
def test_skewed_labels_are_refused_by_error_gates_and_calibration(cli, results, labels, cells, counted):
    inputs = results(OUTCOMES), *labels(cells, "polite,drawn")
    for result in cli("report", *inputs, *GATE), cli("calibrate", *inputs, *LIMITS):
        assert result.status == 2
        assert "write `independent` under `drawn`" in " ".join(result.err.split())
    report = cli("report", *inputs, "--json")
    assert report.status == 0
    counts = report.json["questions"]["polite"]
    assert counts["false_pass_rate"]["total"] + counts["false_fail_rate"]["total"] == counted


@pytest.mark.parametrize(
    "cells",
    [SAMPLE, mark_drawn(FAILURES, "independent"), mark_drawn(SAMPLE | PASSES, "random") | FAILURES],
    ids=["sample", "independent", "every case"],
)
def test_unbiased_labels_pass_the_error_gate(cli, results, labels, cells):
    assert cli("report", results(OUTCOMES), *labels(cells, "polite,drawn"), *GATE).status == 0


@pytest.mark.parametrize("arguments", [(0, 5, 3, 10), (3, 5, 3, 10), (4, 9, 8, 10), (60, 100, 20_000, 100_000)])
def test_tail_probability_matches_scipy(arguments):
    count, size, success_count, total = arguments
    expected = hypergeom.sf(count - 1, total, success_count, size)
    assert compute_hypergeometric_tail(*arguments) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("group_size", [1, 10])
def test_random_samples_are_rarely_reported(group_size):
    rng, alarm_count = random.Random(0), 0
    statuses = ["failed"] * 10 + ["held"] * 5 + ["passed"] * 45
    cases = [Case(f"{group}-{n}", status) for group, status in enumerate(statuses) for n in range(group_size)]
    splits = Splits({case.key: case.key.partition("-")[0] for case in cases})
    for _ in range(500):
        groups = rng.sample(range(len(statuses)), rng.choice([3, 10, 30]))
        samples = {f"{group}-{n}": Sample("unknown") for group in groups for n in range(group_size)}
        alarm_count += bool(find_skews(cases, samples, splits))
    assert alarm_count <= 1
