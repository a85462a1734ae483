"""Detect labels that were selected by jev's verdict although the labels file does not say so."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from kitaru_jev.analysis.results.model import Case
from kitaru_jev.labels.splits import Splits, get_sampling_key
from kitaru_jev.storage.files.results import Status

# The significance level of each one-sided test. A sample is tested for each of the three statuses.
_ALPHA = 0.0001
# The minimum ratio of a status's odds among the labels to its odds in the results, which is about the factor by which
# an error rate is understated. An unbiased sample of one period can differ from the results of several, above all in
# passes after a regression, so a random draw and an excess of passes need higher ratios.
_MIN_ODDS_RATIOS: dict[str, dict[Status, float]] = {
    "unknown": {"failed": 2, "held": 2, "passed": 20},
    "random": {"failed": 4, "held": 4, "passed": 20},
}


class Sample(NamedTuple):
    """The labels that claim one method of selection. `draw` is the id of a random draw, if it has one."""

    selection: Literal["unknown", "random"]
    draw: str = ""


class Skew(NamedTuple):
    """`sample_count` of the `size` labels of `sample` have `status`, and `expected_count` of the `total` results."""

    sample: Sample
    status: Status
    sample_count: int
    size: int
    expected_count: int
    total: int

    def describe(self) -> str:
        origin = "that do not say how they were drawn" if self.sample.selection == "unknown" else "marked random"
        draw = f" in {self.sample.draw}" if self.sample.draw else ""
        return (
            f"jev {self.status} {self.sample_count:,} of the {self.size:,} cases with labels {origin}{draw}, but only "
            f"{self.expected_count:,} of all {self.total:,}. Labels selected by verdict give a wrong error rate. "
            "If these were, empty their `drawn` cells, write `id` under `drawn_by`, and label a random sample with "
            "`kitaru-jev label`. If they were chosen without regard to the verdict, write `independent` under `drawn`."
        )


def find_skews(cases: Sequence[Case], samples: Mapping[str, Sample], splits: Splits) -> list[Skew]:
    """Return the samples with far more of one status than `cases` have. `samples` is keyed by `Case.key`."""
    judged = [case for case in cases if case.status in _MIN_ODDS_RATIOS["unknown"]] if samples else []
    cases_by_sample: defaultdict[Sample, list[Case]] = defaultdict(list)
    for case in judged:
        if sample := samples.get(case.key):
            cases_by_sample[sample].append(case)
    # Together, the labels of every case are unbiased, however each part was selected.
    if sum(map(len, cases_by_sample.values())) == len(judged):
        return []
    totals = Counter(case.status for case in judged)
    skews = (_test_sample(sample, members, totals, splits) for sample, members in cases_by_sample.items())
    return [skew for skew in skews if skew]


def compute_hypergeometric_tail(count: int, size: int, success_count: int, total: int) -> float:
    """Return the probability of `count` or more of the `success_count` in `total`, in a random sample of `size`."""

    # Importing `scipy.stats.hypergeom` takes longer than a report.
    def log_choose(n: int, k: int) -> float:
        return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)

    return sum(
        math.exp(log_choose(success_count, k) + log_choose(total - success_count, size - k) - log_choose(total, size))
        for k in range(max(count, size + success_count - total), min(size, success_count) + 1)
    )


def _test_sample(sample: Sample, cases: Sequence[Case], totals: Counter[Status], splits: Splits) -> Skew | None:
    counts, size, total = Counter(case.status for case in cases), len(cases), totals.total()
    for status, min_ratio in _MIN_ODDS_RATIOS[sample.selection].items():
        count, expected_count = counts[status], totals[status]
        if not count or count * (total - expected_count) < min_ratio * expected_count * (size - count):
            continue
        # The cases of a group are correlated, so the test takes one of each.
        shuffled = sorted(cases, key=lambda case: get_sampling_key(case.key))
        statuses = list({splits.get_group(case.key): case.status for case in shuffled}.values())
        if compute_hypergeometric_tail(statuses.count(status), len(statuses), expected_count, total) < _ALPHA:
            return Skew(sample, status, count, size, expected_count, total)
    return None
