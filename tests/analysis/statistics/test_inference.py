"""Expected values come from Newcombe (1998), R's contingencytables, SciPy, scikit-learn and torchmetrics."""

import random

import pytest
from pytest import approx
lazy from scipy.stats import binomtest, fisher_exact

from kitaru_jev.analysis.statistics import inference


@pytest.mark.parametrize(
    ("count", "total", "interval"), [(81, 263, (0.2553, 0.3662)), (15, 148, (0.0624, 0.1605)), (0, 20, (0, 0.1611))]
)
def test_wilson_interval_matches_published_values(count, total, interval):
    assert inference.compute_wilson_interval(count, total) == approx(interval, abs=5e-5)


@pytest.mark.parametrize(("count", "total", "interval"), [(15, 148, (0.0578, 0.1617)), (1, 29, (0.0009, 0.1776))])
def test_clopper_pearson_bound_matches_published_values(count, total, interval):
    low = 1 - inference.compute_upper_bound(total - count, total, 0.975)
    high = inference.compute_upper_bound(count, total, 0.975)
    assert (low, high) == approx(interval, abs=5e-5)


@pytest.mark.parametrize("total", [1, 2, 7, 30])
def test_binomial_statistics_match_scipy_for_every_count(total):
    for count in range(total + 1):
        two_sided, one_sided = binomtest(count, total), binomtest(count, total, alternative="less")
        assert inference.compute_wilson_interval(count, total) == approx(
            tuple(two_sided.proportion_ci(method="wilson"))
        )
        assert inference.compute_upper_bound(count, total) == approx(one_sided.proportion_ci().high)
        assert inference.compute_mcnemar_p_value(count, total - count) == approx(two_sided.pvalue)


def test_paired_statistics_match_published_values():
    assert inference.compute_mcnemar_p_value(6, 16) == approx(0.052479, abs=5e-7)
    assert inference.compute_mcnemar_p_value(0, 0) == 1
    assert inference.compute_paired_difference(59, 16, 6, 80) == approx((-0.0621, -0.1186, -0.0046), abs=5e-5)


def test_brier_score_and_calibration_error_match_published_values():
    assert inference.compute_brier_score([(0.1, False), (0.9, True), (0.8, True), (0.3, False)]) == approx(0.0375)
    forecasts = [(0.25, False), (0.25, False), (0.55, True), (0.75, True), (0.75, True)]
    assert inference.compute_calibration_error(forecasts, bins=2) == approx(0.29)


def test_auroc_matches_scikit_learn():
    assert inference.compute_auroc([(0.1, False), (0.4, False), (0.35, True), (0.8, True)]) == 0.75
    assert inference.compute_auroc([(0.1, True)]) is None


@pytest.mark.parametrize("table", [[[8, 2], [1, 5]], [[0, 9], [4, 4]], [[130, 870], [10_000, 89_000]]])
def test_fisher_p_value_matches_scipy(table):
    (a, b), (c, d) = table
    expected = fisher_exact(table, "greater").pvalue
    assert inference.compute_fisher_p_value(a, a + b, a + c, a + b + c + d) == approx(expected)


def test_holm_adjustment_is_monotonic_in_rank():
    assert inference.adjust_holm([0.01, 0.04, 0.03, 0.005]) == approx([0.03, 0.06, 0.06, 0.02])


@pytest.mark.parametrize(("limit", "expected"), [(0.05, [59, 93, 124]), (0.10, [29, 46, 61])])
def test_cases_needed_for_zero_to_two_errors(limit, expected):
    assert [inference.count_cases_needed(errors, limit) for errors in range(3)] == expected


def test_rate_of_zero_cases_has_no_interval():
    assert inference.compute_rate(0, 0) == inference.Rate(0, 0, None, None)


def test_cluster_has_the_effective_size_of_one_case():
    assert inference.compute_clustered_rate(3, [1] * 10) == inference.compute_rate(3, 10)
    assert inference.compute_clustered_rate(0, [500]).high == approx(inference.compute_rate(0, 1).high)


@pytest.mark.parametrize("size", [5, 20, 100])
@pytest.mark.parametrize("error_rates", [(0, 0.04), (0.02, 0.1), (0.1,) * 5, (0.02, 0.05, 0.05, 0.2), (0.3,) * 3])
def test_bounded_mean_covers_each_difference_from_the_selected_best(size, error_rates):
    """Rare, confident errors are the worst case for a small sample."""
    rng, miss_counts = random.Random(1), [0] * len(error_rates)
    for _ in range(600):
        losses = [[0.98 * (rng.random() < rate) for _ in range(size)] for rate in error_rates]
        best, *others = sorted(range(len(error_rates)), key=lambda n: sum(losses[n]))
        for n in others:
            differences = [a - b for a, b in zip(losses[n], losses[best], strict=True)]
            _, low, high = inference.compute_bounded_mean(differences, len(others))
            miss_counts[n] += not low <= 0.98 * (error_rates[n] - error_rates[best]) <= high
    assert max(miss_counts) / 600 <= 0.05
