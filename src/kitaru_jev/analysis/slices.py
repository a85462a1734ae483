"""Slice a question's cases by version, model, tool, date or metadata, and test which slices do worse."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, date, timedelta
from functools import cache
from typing import NamedTuple

from kitaru_jev.analysis.question_report import QuestionReport, compute_verdict_rates
from kitaru_jev.analysis.results.model import DECIDED, UNDECIDED, Case, QuestionResults
from kitaru_jev.analysis.results.population import AgentVersion, SessionOrigin, merge_version_records
from kitaru_jev.analysis.sampling import build_sample
from kitaru_jev.analysis.scales import Measurements, get_scale
from kitaru_jev.analysis.statistics.inference import (
    CONFIDENCE,
    ClusteredCount,
    Rate,
    adjust_holm,
    compute_clustered_p_value,
)
from kitaru_jev.analysis.true_rate import TrueRate, estimate_true_rate
from kitaru_jev.errors import InputError
from kitaru_jev.labels.splits import Splits
from kitaru_jev.storage.files.results import Status
lazy from kitaru_jev.masking import mask

NO_VALUE_NAME, NOT_RECORDED_NAME = "(none)", "(not recorded)"
_RESERVED_NAME = re.compile(r'["\s]*\((none|not\s+recorded|test\s+split)\)["\s]*')
# Masks are numbered per session, so the number would split a slice arbitrarily.
_MASK_NUMBER = re.compile(r"(\[masked [^][#]+) #\d+")
_PERIOD_DAYS = {"day": 1, "week": 7}
_MIN_TRUE_RATE_LABEL_COUNT = 20


@dataclass(frozen=True, slots=True)
class Slice:
    """`p_value` tests for more failures than in the other cases, and is corrected for the number of slices."""

    name: str
    start: date | None
    cases: list[Case]
    statuses: Counter[Status]
    pass_rate: Rate
    coverage: Rate
    measurements: Measurements
    p_value: float | None
    true_rate: TrueRate | None

    @property
    def undecided(self) -> int:
        return _count_undecided(self.statuses)

    @property
    def is_worse(self) -> bool:
        return self.p_value is not None and self.p_value <= 1 - CONFIDENCE


@dataclass(frozen=True)
class Slicing:
    by: str
    slices: list[Slice]
    has_verdicts: bool

    @property
    def overlaps(self) -> bool:
        return self.by in ("model", "tool")

    @property
    def days(self) -> int | None:
        """The length of each slice, if `by` is a period."""
        return _PERIOD_DAYS.get(self.by)


class _SliceKey(NamedTuple):
    """The value that a slice's sessions share. `start` is the first day of a period."""

    sort_order: tuple[int, str, int]
    name: str
    start: date | None = None


_NO_VALUE, _NOT_RECORDED = _SliceKey((1, "", 0), NO_VALUE_NAME), _SliceKey((2, "", 0), NOT_RECORDED_NAME)
_TEST_SPLIT = _SliceKey((3, "", 0), "(test split)")


def build_slicing(report: QuestionReport, by: str) -> Slicing:
    results, origins = report.results, report.results.population.origins
    if results.cases and not origins:
        raise InputError(
            f"Cannot use --by {by}: the results have no session metadata, which release 0.1.0 did not store. "
            "Write the file again with `kitaru-jev run`, or report on the server's rows."
        )
    get_keys, cases_by_key = _create_key_function(results, by), defaultdict[_SliceKey, list[Case]](list)
    for case in results.cases:
        for key in get_keys(origins[case.session_id]) if case.session_id in origins else [_NOT_RECORDED]:
            cases_by_key[key].append(case)
    # A metadata value, such as a ticket number, can identify a session.
    if by.startswith("metadata.") and (hidden_ids := report.hidden_session_ids):
        for key in [key for key in cases_by_key if key not in (_NO_VALUE, _NOT_RECORDED)]:
            if all(case.session_id in hidden_ids for case in cases_by_key[key]):
                cases_by_key[_TEST_SPLIT] += cases_by_key.pop(key)
    keys, splits, scale, slices = sorted(cases_by_key), report.labels.splits, get_scale(results.question), []
    p_values = compute_slice_p_values([cases_by_key[key] for key in keys], results.cases, splits)
    for key, p_value in zip(keys, p_values, strict=True):
        cases = cases_by_key[key]
        statuses = Counter(case.status for case in cases)
        pass_rate, coverage = compute_verdict_rates(results, cases, splits)
        slices.append(
            Slice(
                name=key.name,
                start=key.start,
                cases=cases,
                statuses=statuses,
                pass_rate=pass_rate,
                coverage=coverage,
                measurements=Measurements() if results.has_verdicts else scale.measure_cases(cases, []),
                p_value=p_value if results.has_verdicts else None,
                true_rate=_estimate_slice_rate(report, cases),
            )
        )
    return Slicing(by, slices, results.has_verdicts)


def compute_slice_p_values(
    slices: Collection[Sequence[Case]], cases: Sequence[Case], splits: Splits
) -> list[float | None]:
    """Test each of `slices` against the rest of `cases`, with Holm's correction. None if either side is empty.

    Undecided cases on either side could hide failures, so one test counts them as failing and another omits them.
    """
    applicable = (*DECIDED, *UNDECIDED)
    has_undecided = any(case.status in UNDECIDED for case in cases)
    tests = [_create_test(cases, statuses, splits) for statuses in (DECIDED, applicable)[: 1 + has_undecided]]
    total, p_values = sum(case.status in applicable for case in cases), list[float | None]()
    for members in slices:
        is_testable = 0 < sum(case.status in applicable for case in members) < total
        p_values.append(len(tests) * min(test(members) for test in tests) if is_testable else None)
    adjusted = iter(adjust_holm([p for p in p_values if p is not None]))
    return [None if p is None else next(adjusted) for p in p_values]


def _create_test(
    cases: Sequence[Case], statuses: Sequence[Status], splits: Splits
) -> Callable[[Sequence[Case]], float]:
    """Return a function from a slice of `cases` to the p-value that more of those with `statuses` do not pass."""

    def count_cases(members: Sequence[Case]) -> tuple[ClusteredCount, dict[str, int]]:
        counted = [case for case in members if case.status in statuses]
        sizes = Counter(splits.get_group(case.session_id) for case in counted) if splits.group_by_session else {}
        sum_of_squares = sum(size * size for size in sizes.values()) or len(counted)
        return ClusteredCount(sum(case.status != "passed" for case in counted), len(counted), sum_of_squares), sizes

    (whole, whole_sizes), compute_p_value = count_cases(cases), cache(compute_clustered_p_value)

    def test_slice(members: Sequence[Case]) -> float:
        part, sizes = count_cases(members)
        removed = sum(size * (2 * whole_sizes[group] - size) for group, size in sizes.items()) or part.total
        rest = ClusteredCount(whole.count - part.count, whole.total - part.total, whole.sum_of_squares - removed)
        return compute_p_value(part, rest)

    return test_slice


def _estimate_slice_rate(report: QuestionReport, cases: Sequence[Case]) -> TrueRate | None:
    """Use the report's sample, unless labels without a draw record are a larger sample of this slice alone."""
    labels = report.labels
    label_count = sum(case.session_id in labels.drawn for case in cases) if labels.drawn else 0
    if label_count < _MIN_TRUE_RATE_LABEL_COUNT or not report.results.has_verdicts:
        return None
    rate = estimate_true_rate(cases, report.sample, labels.splits)
    if rate is None or rate.labelled < label_count:
        sample = build_sample(report.results.with_cases(cases), labels.drawn, labels.draws, labels.splits)
        rates = filter(None, (rate, estimate_true_rate(cases, sample, labels.splits)))
        rate = max(rates, key=lambda candidate: candidate.labelled, default=None)
    return rate if rate and rate.labelled >= _MIN_TRUE_RATE_LABEL_COUNT else None


def _count_undecided(statuses: Counter[Status]) -> int:
    return sum(statuses[status] for status in UNDECIDED)


def _create_key_function(results: QuestionResults, by: str) -> Callable[[SessionOrigin], Iterable[_SliceKey]]:
    """Return a function from a session's origin to the keys of its slices."""
    if by in _PERIOD_DAYS:
        make_key = cache(_make_week_key if by == "week" else _make_day_key)
        return lambda origin: [make_key(origin.started_at.astimezone(UTC).date()) if origin.started_at else _NO_VALUE]
    origins = [results.population.get_origin(case.session_id) for case in results.cases]
    if by == "version":
        records = merge_version_records(origin.version for origin in origins)
        keys_by_version = {version: _make_version_key(record) for version, record in records.items()}
        return lambda origin: [keys_by_version[origin.version]]
    redact, values = results.redact, {value for origin in origins for value in origin.values or ()}
    keys = {value: _make_masked_key(by.removeprefix("metadata."), value, redact) for value in values}
    return lambda origin: [_NOT_RECORDED] if origin.values is None else {keys[v] for v in origin.values} or [_NO_VALUE]


def _make_day_key(day: date) -> _SliceKey:
    return _SliceKey((0, "", day.toordinal()), day.isoformat(), day)


def _make_week_key(day: date) -> _SliceKey:
    year, week, weekday = day.isocalendar()
    return _make_day_key(day - timedelta(weekday - 1))._replace(name=f"{year}-W{week:02}")


def _make_version_key(version: AgentVersion) -> _SliceKey:
    if not version.is_known:
        return _NO_VALUE
    agent = version.agent or version.agent_id or ""
    name = f"{agent}@{version.id if version.number is None else version.number}"
    return _SliceKey((0, agent, version.number or 0), name)


def _make_masked_key(field_name: str, value: str, redact: bool | list[str]) -> _SliceKey:
    """Mask `value` under `field_name`, which may identify it as a secret. Quote it if it resembles a reserved name."""
    [masked_value] = mask({field_name: value}, redact).value.values()
    name = _MASK_NUMBER.sub(r"\1", masked_value)
    name = f'"{name}"' if _RESERVED_NAME.fullmatch(name) else name
    return _SliceKey((0, name, 0), name)
