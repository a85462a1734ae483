"""Pair the sessions of two runs, and test the difference in their verdicts."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from kitaru_jev.analysis.gates import (
    BrokenGate,
    EvidenceGate,
    Gate,
    Regression,
    RegressionCounts,
    RegressionGate,
    check_calibrations,
    check_models,
    check_versions,
)
from kitaru_jev.analysis.results.grouping import find_wording_differences, have_same_thresholds
from kitaru_jev.analysis.results.model import DECIDED, UNJUDGED, Case, PopulationSummary, QuestionResults
from kitaru_jev.analysis.scales import get_scale
from kitaru_jev.analysis.statistics.inference import Difference, compute_mcnemar_p_value, compute_paired_difference
from kitaru_jev.errors import InputError
from kitaru_jev.params.model_names import normalize_model_name
from kitaru_jev.storage.files.results import Status

# A session's case in each run, or None in a run that lacks it.
type Pair = tuple[Case | None, Case | None]
type PairStatus = Status | Literal["absent"]
type Change = Literal["broken", "fixed", "pass_lost", "not_cleared", "unpaired"]


@dataclass(frozen=True)
class Flip:
    change: Change
    before: Case | None
    after: Case | None
    near_threshold: bool

    @property
    def session_id(self) -> str:
        case = self.before or self.after
        assert case is not None
        return case.session_id


@dataclass(frozen=True)
class QuestionComparison:
    """`pairs` counts the sessions with a verdict in both runs. Only those are tested; the rest are in `left_out`."""

    name: str
    pairs: int
    both_passed: int
    both_failed: int
    fixed: int
    regressions: RegressionCounts
    left_out: dict[tuple[PairStatus, PairStatus], int]
    p_value: float | None
    difference: Difference | None
    # Excludes the pairs with a session in `Comparison.hidden_ids`, which `hidden_flip_count` counts.
    flips: list[Flip]
    hidden_flip_count: int
    differs_in: list[str]


@dataclass(frozen=True)
class Comparison:
    questions: list[QuestionComparison]
    only_after: list[str]
    gates: list[Gate]
    before: PopulationSummary
    after: PopulationSummary
    # The sessions of the test split, and their replays. They are counted, and never named.
    hidden_ids: Collection[str] = ()


def compare_runs(
    before: Sequence[QuestionResults],
    after: Sequence[QuestionResults],
    max_broken: int | None = None,
    fail_on_regression: bool = False,
    pair_by: str | None = None,
    test_ids: Collection[str] = (),
) -> Comparison:
    """Compare each question that has verdicts on sessions. Findings cannot be paired across runs."""
    before, after = ([results for results in run if results.unit.is_one_per_session] for run in (before, after))
    first, second = ({results.name: results for results in run if results.has_verdicts} for run in (before, after))
    questions, is_gated = [], max_broken is not None or fail_on_regression
    both = [*first.values(), *second.values()]
    gates = check_models(both) + check_calibrations(both) + check_versions(second.values()) if is_gated else []
    replay_ids = (
        case.session_id for results in after if test_ids for case in results.cases if case.baseline_id in test_ids
    )
    hidden_ids = {*test_ids, *replay_ids}
    for name, old in first.items():
        # If the second run lacks the question, all of its sessions are absent.
        new = second.get(name) or old.with_cases([])
        pairs = pair_cases(old, new, pair_by)
        questions.append(_compare_question(old, new, pairs, hidden_ids))
        gates += _check_gates(questions[-1], max_broken, fail_on_regression)
        # A subset cannot exceed `max_broken` alone, but fixes in older versions could offset its regressions.
        newest = new.population.find_newest_versions(new.session_ids) if fail_on_regression else {}
        for version, session_ids in newest.items():
            version_pairs = [(a, b) for a, b in pairs if b and b.session_id in session_ids]
            subset = _compare_question(old, new, version_pairs, hidden_ids)
            gates += (replace(gate, version=version) for gate in _check_gates(subset, None, fail_on_regression))
    only_after = [name for name in second if name not in first]
    for name in only_after:
        old, new = second[name].with_cases([]), second[name]
        question = _compare_question(old, new, pair_cases(old, new, None), hidden_ids)
        gates += _check_gates(question, max_broken, fail_on_regression)
    if not any(question.pairs for question in questions):
        gates.append(EvidenceGate(None, "rows", False, "pairs"))
    before_summary, after_summary = map(PopulationSummary.from_results, (before, after))
    return Comparison(questions, only_after, gates, before_summary, after_summary, hidden_ids)


def pair_cases(before: QuestionResults, after: QuestionResults, pair_by: str | None) -> list[Pair]:
    """Pair cases by the `pair_by` field, or else by `session_id` or a replay's `baseline_id`."""
    if pair_by is None:
        return list(_pair_by_id(before, after))
    first, second = _index_by_pair_key(before, pair_by, "first"), _index_by_pair_key(after, pair_by, "second")
    return [(first.get(key), second.get(key)) for key in second | first]


def get_pair_status(case: Case | None) -> PairStatus:
    return case.status if case else "absent"


def _pair_by_id(before: QuestionResults, after: QuestionResults) -> Iterator[Pair]:
    unpaired, paired_ids = {case.session_id: case for case in before.cases}, set()
    for case in after.cases:
        key = case.session_id if case.session_id in unpaired else case.baseline_id or case.session_id
        if key in paired_ids:
            raise InputError(f"Session {key} has two replays in the second run. Compare one experiment run at a time.")
        if key in unpaired:
            paired_ids.add(key)
        yield unpaired.pop(key, None), case
    yield from ((case, None) for case in unpaired.values())


def _index_by_pair_key(results: QuestionResults, pair_by: str, run_name: str) -> dict[str, Case]:
    cases_by_key: dict[str, Case] = {}
    for case in results.cases:
        if (key := results.population.get_origin(case.session_id).pair_key) is None:
            raise InputError(
                f"Session {case.session_id} of the {run_name} run has no {pair_by}. Choose another --pair-by key. "
                "If release 0.1.0 wrote the file, it has no session metadata: write it again with `kitaru-jev run`."
            )
        if (other := cases_by_key.setdefault(key, case)) is not case:
            raise InputError(
                f"Sessions {other.session_id} and {case.session_id} of the {run_name} run share the {pair_by} {key!r}. "
                "Choose a --pair-by key that is unique per session."
            )
    return cases_by_key


def _compare_question(
    before: QuestionResults, after: QuestionResults, pairs: Sequence[Pair], hidden_ids: Collection[str]
) -> QuestionComparison:
    transitions: Counter[tuple[PairStatus, PairStatus]] = Counter()
    flips = []
    for old, new in pairs:
        old_status, new_status = get_pair_status(old), get_pair_status(new)
        transitions[old_status, new_status] += 1
        if change := _classify_change(old_status, new_status):
            is_near = _is_near_threshold(old, new_status, before) or _is_near_threshold(new, old_status, after)
            flips.append(Flip(change, old, new, is_near))
    both, broken, fixed, neither = (transitions.pop((first, second), 0) for first in DECIDED for second in DECIDED)
    pair_count, changes = both + broken + fixed + neither, Counter(flip.change for flip in flips)
    visible_flips = [f for f in flips if not any(c and c.session_id in hidden_ids for c in (f.before, f.after))]
    return QuestionComparison(
        name=before.name,
        pairs=pair_count,
        both_passed=both,
        both_failed=neither,
        fixed=fixed,
        regressions=RegressionCounts(broken, changes["pass_lost"], changes["not_cleared"], changes["unpaired"]),
        left_out=dict(sorted(transitions.items())),
        p_value=compute_mcnemar_p_value(broken, fixed) if pair_count else None,
        difference=compute_paired_difference(both, broken, fixed, neither) if pair_count else None,
        flips=visible_flips,
        hidden_flip_count=len(flips) - len(visible_flips),
        differs_in=_find_setting_differences(before, after),
    )


def _classify_change(before: PairStatus, after: PairStatus) -> Change | None:
    """Return None if gates ignore the transition. An outage or a hold in the first run could hide a regression too."""
    if after == "passed":
        return "fixed" if before == "failed" else None
    if before == "passed":
        return "broken" if after == "failed" else "pass_lost"
    if "absent" in (before, after):
        return "unpaired"
    if before == "failed":
        return None
    return "not_cleared" if before in UNJUDGED or after in ("failed", *UNJUDGED) else None


def _is_near_threshold(case: Case | None, other_status: PairStatus, results: QuestionResults) -> bool:
    """Whether `case` is within jev's repeat noise of the threshold between its status and `other_status`."""
    if case is None or case.score is None or other_status not in (*DECIDED, "held"):
        return False
    verdict = other_status if case.status == "held" else case.status
    return get_scale(results.question).is_near_threshold(case.score, is_fail_threshold=verdict == "failed")


def _find_setting_differences(before: QuestionResults, after: QuestionResults) -> list[str]:
    models = {normalize_model_name(model) for model in (before.model, after.model) if model}
    differences = ["model"] if len(models) > 1 else []
    if before.rubric and after.rubric:
        differences += find_wording_differences(before.rubric, after.rubric, before.name)
        if not have_same_thresholds(before.rubric, after.rubric, before.name):
            differences.append("thresholds")
    return differences


def _check_gates(question: QuestionComparison, max_broken: int | None, fail_on_regression: bool) -> Iterator[Gate]:
    name, regressions, fixed = question.name, question.regressions, question.fixed
    flips = (flip for flip in question.flips if flip.change != "fixed")
    sessions = [Regression(f.session_id, get_pair_status(f.before), get_pair_status(f.after)) for f in flips]
    if max_broken is not None:
        yield BrokenGate(name, "max-broken", regressions.total <= max_broken, regressions, max_broken, sessions)
    if fail_on_regression:
        yield RegressionGate(name, "fail-on-regression", regressions.total <= fixed, regressions, fixed, sessions)
