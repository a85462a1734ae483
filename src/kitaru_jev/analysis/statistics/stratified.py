"""The estimate and interval of a proportion from a stratified sample."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple, Self

from kitaru_jev.analysis.statistics.inference import Z, compute_wilson_interval


class Stratum(NamedTuple):
    """`sampled` of `size` sessions were drawn for labelling. `default_rate` applies until one has a decisive label.

    A design effect is the factor by which groups multiply a variance: that of the sample, and that of all sessions.
    """

    size: int
    sampled: float
    failing: float
    uncertain: float = 0
    default_rate: float = 0.5
    sample_design_effect: float = 1
    population_design_effect: float = 1

    def estimate_rate(self) -> float:
        decided = self.sampled - self.uncertain
        return self.failing / decided if decided else self.default_rate

    def extrapolate(self, unsampled_fraction: float, uncertain_rate: float) -> Self:
        """Also sample `unsampled_fraction` of the rest. `uncertain_rate` applies if nothing is sampled yet."""
        added = unsampled_fraction * (self.size - self.sampled)
        uncertain_rate = self.uncertain / self.sampled if self.sampled else uncertain_rate
        design_effect_range = self.population_design_effect - self.sample_design_effect
        return self._replace(
            sampled=self.sampled + added,
            failing=self.failing + added * self.estimate_rate() * (1 - uncertain_rate),
            uncertain=self.uncertain + added * uncertain_rate,
            sample_design_effect=self.sample_design_effect + unsampled_fraction * design_effect_range,
        )


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def estimate_stratified_rate(strata: Sequence[Stratum]) -> Estimate:
    """Combine the strata's 95% Wilson limits by MOVER: Zou and Donner (2008).

    An uncertain label, and all of a stratum without labels, passes for `low` and fails for `high`.
    """
    low = _compute_lower_limit(strata)
    high = 1 - _compute_lower_limit([s._replace(failing=s.sampled - s.failing - s.uncertain) for s in strata])
    value = sum(s.size * s.estimate_rate() for s in strata) / sum(s.size for s in strata)
    return Estimate(min(max(value, low), high), low, high)


def count_labels_to_halve(strata: Sequence[Stratum]) -> int | None:
    """Estimate how many more random labels would halve the interval. None if there are too few sessions."""
    sampled = sum(s.sampled for s in strata)
    unsampled = round(sum(s.size for s in strata) - sampled)
    current, uncertain_rate = estimate_stratified_rate(strata), sum(s.uncertain for s in strata) / sampled

    def halves_interval(label_count: int) -> bool:
        projected = estimate_stratified_rate([s.extrapolate(label_count / unsampled, uncertain_rate) for s in strata])
        return 2 * (projected.high - projected.low) <= current.high - current.low

    label_count = bisect_left(range(unsampled + 1), True, lo=1, key=halves_interval)
    return min(round(label_count, 2 - len(str(label_count))), unsampled) if label_count <= unsampled else None


def _compute_lower_limit(strata: Sequence[Stratum]) -> float:
    total = sum(s.size for s in strata)
    # Clamp the rounding error of an extrapolated stratum.
    rates = [min(max(s.failing / s.sampled, 0), 1) if s.sampled else 0 for s in strata]
    value = sum(s.size * rate for s, rate in zip(strata, rates, strict=True)) / total
    squared_margin = 0.0
    for stratum, rate in zip(strata, rates, strict=True):
        weight = stratum.size / total
        if effective_size := stratum.sampled / stratum.sample_design_effect:
            squared_margin += (weight * (rate - compute_wilson_interval(rate * effective_size, effective_size)[0])) ** 2
        # The sessions are themselves a sample of the agent's possible inputs, which adds the between-strata variance.
        squared_margin += Z * Z * weight * (rate - value) ** 2 * stratum.population_design_effect / total
    return max(value - math.sqrt(squared_margin), 0)
