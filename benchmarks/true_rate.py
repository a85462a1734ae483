"""Coverage of the true failure rate's interval, beside labels alone and PPI++. Needs `ppi-python`.

Each trial generates a new population, labels it as `label` would, and estimates the rate as `report` does. The judge is
simulated: a setting gives the share of each outcome, and the share of true failures within it.
"""

import itertools
import warnings

import numpy as np
from common import print_table
from ppi_py import ppi_mean_ci

from kitaru_jev.analysis.results.model import Case, QuestionResults
from kitaru_jev.analysis.sampling import RandomLabel, build_sample
from kitaru_jev.analysis.statistics.inference import compute_wilson_interval
from kitaru_jev.analysis.true_rate import estimate_true_rate
from kitaru_jev.labels.draws import Draw
from kitaru_jev.labels.parsing import Label
from kitaru_jev.labels.splits import Splits, get_sampling_key

SESSION_COUNT = 2000
TRIAL_COUNT = 1500
STATUSES = "passed", "held", "failed"
# The judge's probability of failure for each status, which PPI++ uses as its prediction.
PREDICTIONS = np.array([0.05, 0.5, 0.95])
# The shares of the statuses, then the true failure rate within each.
JUDGES = {
    "calibrated": ((0.75, 0.10, 0.15), (0.05, 0.5, 0.95)),
    "passes hide 2%": ((0.90, 0.05, 0.05), (0.02, 1.0, 1.0)),
    "passes hide 15%": ((0.80, 0.10, 0.10), (0.15, 0.8, 1.0)),
    "40% of failures are false": ((0.60, 0.10, 0.30), (0.0, 0.2, 0.6)),
    "uninformative": ((0.60, 0.20, 0.20), (0.2, 0.2, 0.2)),
}
# The labels drawn from the first week, then the `--sample` of a draw from both weeks.
DESIGNS = (0, 40), (0, 100), (0, 300), (100, 40), (300, 100)
# With two draws, the second week has this many more failures among the sessions that would otherwise pass.
REGRESSION = 0.1

SESSION_IDS = sorted((f"s{index}" for index in range(SESSION_COUNT)), key=get_sampling_key)
IS_SECOND_WEEK = np.array([int(session_id[1:]) % 2 for session_id in SESSION_IDS], dtype=bool)
CASES = np.array([[None] * len(STATUSES)] * SESSION_COUNT)
for (index, session_id), (column, status) in itertools.product(enumerate(SESSION_IDS), enumerate(STATUSES)):
    CASES[index, column] = Case(session_id, status)


def simulate_setting(rng, judge, design):
    """Return the true rate, and each trial's 95% intervals of kitaru-jev, labels alone and PPI++."""
    (shares, rates), (first_count, second_count) = map(np.array, judge), design
    first_week = np.flatnonzero(~IS_SECOND_WEEK)
    first_draw, second_draw = (
        Draw.from_session_ids(SESSION_IDS[i] for i in first_week),
        Draw.from_session_ids(SESSION_IDS),
    )
    draws = {draw.id: draw for draw in (first_draw, second_draw)}
    draw_ids = dict.fromkeys(range(second_count), second_draw.id) | dict.fromkeys(
        first_week[:first_count], first_draw.id
    )
    # The sample's structure does not depend on the outcomes, so only its labels change between trials.
    drawn = {SESSION_IDS[i]: RandomLabel(Label("pass"), True, frozenset([id_])) for i, id_ in draw_ids.items()}
    sample = build_sample(QuestionResults("q", None, None, list(CASES[:, 0])), drawn, draws, Splits())
    assert sample.labels.keys() == drawn.keys()
    regressions, intervals = REGRESSION * IS_SECOND_WEEK * bool(first_count), []
    for _ in range(TRIAL_COUNT):
        outcomes = rng.choice(len(STATUSES), SESSION_COUNT, p=shares)
        failures = rng.random(SESSION_COUNT) < 1 - (1 - rates[outcomes]) * (1 - regressions)
        sample.labels.update({SESSION_IDS[i]: Label("fail" if failures[i] else "pass") for i in draw_ids})
        rate = estimate_true_rate(CASES[np.arange(SESSION_COUNT), outcomes].tolist(), sample, Splits())
        # The other methods need one uniform sample, so they get the draw that covers both weeks.
        labels, predictions = failures[:second_count].astype(float), PREDICTIONS[outcomes]
        ppi_interval = ppi_mean_ci(labels, predictions[:second_count], predictions[second_count:], alpha=0.05)
        intervals.append(
            [(rate.low, rate.high), compute_wilson_interval(labels.sum(), second_count), np.ravel(ppi_interval)]
        )
    return 1 - (1 - shares @ rates) * (1 - regressions.mean()), np.array(intervals)


def measure_coverage():
    rng = np.random.default_rng(0)
    for (name, judge), design in itertools.product(JUDGES.items(), DESIGNS):
        true_rate, intervals = simulate_setting(rng, judge, design)
        coverages = ((intervals[..., 0] <= true_rate) & (true_rate <= intervals[..., 1])).mean(axis=0)
        widths = np.nanmean(intervals[..., 1] - intervals[..., 0], axis=0)
        cells = (f"{coverage:.1%}, {100 * width:.1f}" for coverage, width in zip(coverages, widths, strict=True))
        yield name, f"{true_rate:.1%}", " then ".join(str(count) for count in design if count), *cells


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # PPI++ divides by zero when no label is a failure
    print_table(["judge", "failing", "labels", "kitaru-jev", "labels alone", "PPI++"], measure_coverage())
