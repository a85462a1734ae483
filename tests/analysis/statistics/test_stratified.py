import numpy as np
import pytest
from pytest import approx

from kitaru_jev.analysis.statistics.stratified import Stratum, count_labels_to_halve, estimate_stratified_rate

STRATA = [Stratum(800, 50, 2), Stratum(120, 20, 9), Stratum(80, 20, 18)]


def test_estimate_and_interval_of_three_strata():
    assert estimate_stratified_rate(STRATA) == approx((0.158, 0.1183, 0.2395), abs=5e-5)


def test_uncertain_labels_count_as_failures_only_for_the_upper_limit():
    estimate = estimate_stratified_rate([STRATA[0]._replace(uncertain=5), *STRATA[1:]])
    assert estimate.low == estimate_stratified_rate(STRATA).low
    assert estimate.high == approx(estimate_stratified_rate([Stratum(800, 50, 7), *STRATA[1:]]).high)


def test_unsampled_stratum_widens_both_limits():
    sampled = estimate_stratified_rate([Stratum(10**9, 40, 10)])
    combined = estimate_stratified_rate([Stratum(10**9, 40, 10), Stratum(10**9, 0, 0)])
    assert (combined.low, combined.high) == approx((sampled.low / 2, sampled.high / 2 + 0.5), abs=1e-6)


def test_projected_label_count_halves_the_interval():
    strata = [Stratum(80_000, 80, 4), Stratum(20_000, 20, 16)]
    scale = 1 + count_labels_to_halve(strata) / 100
    before = estimate_stratified_rate(strata)
    after = estimate_stratified_rate([Stratum(size, n * scale, k * scale) for size, n, k, *_ in strata])
    assert (after.high - after.low) / (before.high - before.low) == approx(0.5, abs=0.02)
    assert count_labels_to_halve([Stratum(120, 100, 20)]) is None


def test_design_effect_divides_the_sample_size():
    grouped = estimate_stratified_rate([Stratum(1000, 100, 20, sample_design_effect=10)])
    assert grouped == approx(estimate_stratified_rate([Stratum(1000, 10, 2)]))


def test_more_labels_of_the_same_groups_do_not_halve_the_interval():
    assert count_labels_to_halve([Stratum(1000, 100, 20)])
    assert not count_labels_to_halve([Stratum(1000, 100, 20, sample_design_effect=10, population_design_effect=100)])


@pytest.mark.parametrize("label_count", [40, 100, 300])
@pytest.mark.parametrize(
    ("weights", "rates"),
    [
        pytest.param((0.75, 0.1, 0.15), (0.05, 0.5, 0.95), id="calibrated"),
        pytest.param((0.9, 0.05, 0.05), (0.02, 1, 1), id="passes hide 2%"),
        pytest.param((0.6, 0.1, 0.3), (0, 0.2, 0.6), id="false failures"),
        pytest.param((0.6, 0.2, 0.2), (0.2, 0.2, 0.2), id="uninformative"),
    ],
)
def test_interval_covers_the_true_rate_for_any_judge(weights, rates, label_count):
    rng, true_rate, covered_count = np.random.default_rng(7), np.dot(weights, rates), 0
    for _ in range(2000):
        sampled, rest = rng.multinomial(label_count, weights), rng.multinomial(2000 - label_count, weights)
        counts = zip(sampled + rest, sampled, rng.binomial(sampled, rates), strict=True)
        estimate = estimate_stratified_rate([Stratum(*map(int, stratum)) for stratum in counts])
        covered_count += estimate.low <= true_rate <= estimate.high
    assert covered_count / 2000 >= 0.93
