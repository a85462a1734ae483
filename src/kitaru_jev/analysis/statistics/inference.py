"""Confidence intervals, hypothesis tests and scoring rules."""

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean
from typing import NamedTuple

lazy from scipy import special

CONFIDENCE = 0.95
Z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
# The Dirichlet weight of the unobserved worst value. Gaffke uses 1, which covers 96% or more and has less power.
_WORST_VALUE_WEIGHT = 0.75

# The predicted probability of an event, and whether it occurred.
type Forecast = tuple[float, bool]


@dataclass(frozen=True)
class Rate:
    """A proportion with its 95% Wilson interval. `low` and `high` are None if `total` is 0."""

    count: int
    total: int
    low: float | None
    high: float | None


@dataclass(frozen=True)
class Mean:
    value: float | None
    count: int


class Difference(NamedTuple):
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class ClusteredCount:
    """`count` of `total` cases. `sum_of_squares` is over their clusters' sizes, so it is `total` without clusters."""

    count: int
    total: int
    sum_of_squares: int


class ReliabilityBin(NamedTuple):
    mean: float
    observed_rate: Rate


def compute_rate(count: int, total: int) -> Rate:
    return Rate(count, total, *compute_wilson_interval(count, total)) if total else Rate(0, 0, None, None)


def compute_clustered_rate(count: int, cluster_sizes: Collection[int]) -> Rate:
    """Use Kish's effective sample size, so that the interval holds under perfect correlation within a cluster."""
    if (total := sum(cluster_sizes)) == len(cluster_sizes):
        return compute_rate(count, total)
    effective_size = total * total / sum(size * size for size in cluster_sizes)
    return Rate(count, total, *compute_wilson_interval(count / total * effective_size, effective_size))


def compute_mean(values: Sequence[float]) -> Mean:
    return Mean(fmean(values) if values else None, len(values))


def compute_wilson_interval(count: float, total: float, z: float = Z) -> tuple[float, float]:
    """Wilson's score interval: method 3 of Newcombe (1998) for a single proportion."""
    # Importing the implementation in `scipy.stats` takes longer than a report.
    centre, margin = count + z * z / 2, z * math.sqrt(count * (total - count) / total + z * z / 4)
    low, high = ((centre + sign * margin) / (total + z * z) for sign in (-1, 1))
    return low if count else 0.0, high if count < total else 1.0


def compute_upper_bound(errors: int, total: int, confidence: float = CONFIDENCE) -> float:
    """The one-sided exact binomial bound of Clopper and Pearson (1934)."""
    return 1.0 if errors >= total else float(special.betaincinv(errors + 1, total - errors, confidence))


def count_cases_needed(errors: int, limit: float, confidence: float = CONFIDENCE) -> int:
    """Return the smallest sample size at which the Clopper-Pearson bound for `errors` is at most `limit`."""
    total = max(errors + 1, math.floor(special.bdtrin(errors, 1 - confidence, limit)) - 1)
    while compute_upper_bound(errors, total, confidence) > limit:
        total += 1
    return total


def compute_mcnemar_p_value(broken: int, fixed: int) -> float:
    """The two-sided p-value of McNemar's exact conditional test."""
    return min(1.0, 2 * float(special.bdtr(min(broken, fixed), broken + fixed, 0.5)))


def compute_paired_difference(both: int, broken: int, fixed: int, neither: int) -> Difference:
    """The second pass rate minus the first, with its 95% interval: method 10 of Newcombe (1998) for paired data."""
    total = both + broken + fixed + neither
    first, second = (both + broken) / total, (both + fixed) / total
    first_low, first_high = compute_wilson_interval(both + broken, total)
    second_low, second_high = compute_wilson_interval(both + fixed, total)
    denominator = math.sqrt((both + broken) * (fixed + neither) * (both + fixed) * (broken + neither))
    numerator = both * neither - broken * fixed
    phi = (max(numerator - total / 2, 0) if numerator > 0 else numerator) / denominator if denominator else 0

    def combine_margins(a: float, b: float) -> float:
        return math.sqrt(max(a * a - 2 * phi * a * b + b * b, 0))

    difference = second - first
    lower_margin = combine_margins(second - second_low, first_high - first)
    upper_margin = combine_margins(second_high - second, first - first_low)
    return Difference(difference, difference - lower_margin, difference + upper_margin)


def compute_brier_score(forecasts: Sequence[Forecast]) -> float:
    """The mean squared error of probabilities: Brier (1950)."""
    return fmean((p - occurred) ** 2 for p, occurred in forecasts)


def compute_reliability_bins(forecasts: Sequence[Forecast], bins: int = 10) -> list[ReliabilityBin]:
    """Group `forecasts` into `bins` intervals of equal width, omitting empty bins."""
    groups: list[list[Forecast]] = [[] for _ in range(bins)]
    for forecast in forecasts:
        groups[min(int(forecast[0] * bins + 1e-9), bins - 1)].append(forecast)
    return [
        ReliabilityBin(fmean(p for p, _ in group), compute_rate(sum(y for _, y in group), len(group)))
        for group in groups
        if group
    ]


def compute_calibration_error(forecasts: Sequence[Forecast], bins: int = 10) -> float:
    """The expected calibration error of Naeini, Cooper and Hauskrecht (2015)."""
    groups = compute_reliability_bins(forecasts, bins)
    return sum(abs(mean * rate.total - rate.count) for mean, rate in groups) / len(forecasts)


def compute_auroc(forecasts: Sequence[Forecast]) -> float | None:
    """The probability that a positive outranks a negative, a tie counting half: Hanley and McNeil (1982)."""
    positives, negatives = [p for p, y in forecasts if y], sorted(p for p, y in forecasts if not y)
    if not positives or not negatives:
        return None
    return fmean(bisect_left(negatives, p) + bisect_right(negatives, p) for p in positives) / 2 / len(negatives)


def compute_bounded_mean(values: Sequence[float], interval_count: int = 1) -> Difference:
    """The mean of `values` in [-1, 1], with Gaffke's (2005) 95% bounds, Bonferroni-corrected for `interval_count`."""
    tail = (1 - CONFIDENCE) / 2 / interval_count
    negated = [-value for value in values]
    return Difference(fmean(values), _compute_gaffke_bound(values, tail), -_compute_gaffke_bound(negated, tail))


def _compute_gaffke_bound(values: Sequence[float], tail: float) -> float:
    """Return the `tail` quantile of the Dirichlet-weighted mean of `values` and -1, by a three-moment gamma fit.

    A t interval or a bootstrap has zero width until the sample includes a rare, large difference.
    """
    weights, total = [*Counter(values).items(), (-1, _WORST_VALUE_WEIGHT)], len(values) + _WORST_VALUE_WEIGHT
    mean = sum(value * weight for value, weight in weights) / total
    variance, third_moment = (sum((value - mean) ** k * weight for value, weight in weights) / total for k in (2, 3))
    if (deviation := math.sqrt(variance / (total + 1))) < 1e-9:
        return -1.0
    skew = 2 * third_moment / (total + 1) / (total + 2) / deviation**3
    if abs(skew) < 0.01:
        return max(mean + deviation * NormalDist().inv_cdf(tail), -1.0)
    shape = 4 / skew**2
    quantile = float(special.gammaincinv(shape, tail if skew > 0 else 1 - tail))
    return max(mean + deviation * (quantile - shape) * skew / 2, -1.0)


def compute_fisher_p_value(count: int, size: int, total_count: int, total_size: int) -> float:
    """The one-sided p-value of Fisher's exact test that a subset's `count` / `size` exceeds its complement's."""

    def log_comb(n: int, k: int) -> float:
        return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)

    log_total = log_comb(total_size, size)
    probabilities = (
        math.exp(log_comb(total_count, k) + log_comb(total_size - total_count, size - k) - log_total)
        for k in range(count, min(size, total_count) + 1)
    )
    return min(1.0, math.fsum(probabilities))


def compute_clustered_p_value(subset: ClusteredCount, complement: ClusteredCount) -> float:
    """Fisher's one-sided test on Kish's effective sample sizes, with the counts rounded against `subset`.

    A cluster that is on both sides correlates them positively, which makes the test more conservative.
    """
    if not (subset.total and complement.total):
        return 1.0
    size, other_size = (round(side.total**2 / side.sum_of_squares) for side in (subset, complement))
    count, other_count = subset.count * size // subset.total, -(-complement.count * other_size // complement.total)
    return compute_fisher_p_value(count, size, count + other_count, size + other_size)


def adjust_holm(p_values: Sequence[float]) -> list[float]:
    """Adjust `p_values` for multiple testing under arbitrary dependence: Holm (1979)."""
    adjusted, running_max = [1.0] * len(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        adjusted[index] = running_max = min(1.0, max(running_max, p_values[index] * (len(p_values) - rank)))
    return adjusted
