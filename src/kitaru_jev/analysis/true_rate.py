"""Estimate the rate at which labellers would fail sessions, from random labels stratified by draw and by outcome."""

import math
import shlex
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from kitaru_jev.analysis.results.model import UNJUDGED, Case, QuestionResults
from kitaru_jev.analysis.sampling import Sample
from kitaru_jev.analysis.statistics.stratified import Stratum, count_labels_to_halve, estimate_stratified_rate
from kitaru_jev.labels.splits import Splits, get_sampling_key

_DEFAULT_RATES = {"passed": 0.0, "failed": 1.0, "not_applicable": 0.0}
_MAX_IMPUTED_PROPORTION = 0.05
_MIN_NEW_LABEL_COUNT, _MAX_NEW_LABEL_COUNT = 20, 100


@dataclass(frozen=True)
class TrueRate:
    """`passed_over` counts sampled sessions without a label; `unreached`, sessions that no draw could have selected.

    To cover those, `label_command` asks about `labels_to_draw` sessions. `imputed` counts the sessions with neither a
    verdict nor a label that no random label represents. Too many of them make `is_estimate_supported` false.
    """

    estimate: float
    low: float
    high: float
    labelled: int
    uncertain: int
    passed_over: int
    unreached: int
    more_labels_to_halve: int | None
    imputed: int
    is_estimate_supported: bool
    labels_to_draw: int | None = None
    label_command: str | None = None


def estimate_true_rate(cases: Sequence[Case], sample: Sample, splits: Splits) -> TrueRate | None:
    """Return None unless `sample` has a decisive label among `cases`, which may be any subset of its sessions."""
    sampled_ids = [case.session_id for case in cases if case.session_id in sample.labels] if sample.labels else []
    kinds = Counter(label.kind if (label := sample.labels[id_]) else None for id_ in sampled_ids)
    uncertain, passed_over = kinds["uncertain"] + kinds["missing"], kinds[None]
    if uncertain + passed_over == len(sampled_ids):
        return None
    strata, unreached = build_strata(cases, sample, splits), sum(case.session_id not in sample.parts for case in cases)
    labelled, labels_to_halve = len(sampled_ids) - passed_over, None if unreached else count_labels_to_halve(strata)
    imputed = _count_imputed_sessions(cases, sample)
    estimate, low, high = estimate_stratified_rate(strata)
    is_supported = imputed <= _MAX_IMPUTED_PROPORTION * len(cases)
    return TrueRate(
        estimate, low, high, labelled, uncertain, passed_over, unreached, labels_to_halve, imputed, is_supported
    )


def _count_imputed_sessions(cases: Sequence[Case], sample: Sample) -> int:
    """Count the unjudged sessions without a decisive label that were sampled, or whose stratum has no such label."""
    unjudged_ids = {case.session_id for case in cases if case.status in UNJUDGED}
    decided_ids = {
        id_ for id_ in unjudged_ids if (label := sample.labels.get(id_)) and label.kind not in ("uncertain", "missing")
    }
    decided_parts = {sample.parts.get(id_) for id_ in decided_ids}
    return sum(id_ in sample.labels or sample.parts.get(id_) not in decided_parts for id_ in unjudged_ids - decided_ids)


def build_strata(cases: Sequence[Case], sample: Sample, splits: Splits) -> list[Stratum]:
    """Cross the parts of `sample` with jev's outcome. The sessions that no draw covers are one more part."""
    ids_by_stratum: defaultdict[tuple[Hashable, str], list[str]] = defaultdict(list)
    outcomes: dict[str, bool | None] = {}
    decided_by_part: defaultdict[Hashable, list[bool]] = defaultdict(list)
    for case in cases:
        part = sample.parts.get(case.session_id)
        ids_by_stratum[part, "errors" if case.status in UNJUDGED else case.status].append(case.session_id)
        if case.session_id in sample.labels:
            label = sample.labels[case.session_id]
            is_failure = None if label is None or label.kind in ("uncertain", "missing") else label.kind == "fail"
            outcomes[case.session_id] = is_failure
            decided_by_part[part] += [] if is_failure is None else [is_failure]
    has_groups = bool(splits.group_by_session)
    group_sizes = Counter(splits.get_group(case.session_id) for case in cases) if has_groups else {}
    sampled_group_sizes = Counter(map(splits.get_group, outcomes))

    def compute_design_effect(session_ids: Sequence[str], sizes: Mapping[str, int]) -> float:
        """Kish's, under perfect correlation. `sizes` span all strata, which bounds the covariance between them."""
        return fmean(sizes[splits.get_group(id_)] for id_ in session_ids) if has_groups and session_ids else 1

    strata = []
    for (part, status), session_ids in ids_by_stratum.items():
        sampled_ids = [id_ for id_ in session_ids if id_ in outcomes]
        counts = Counter(outcomes[id_] for id_ in sampled_ids)
        # The labels of another part, such as a cohort of failures, are not representative of this one.
        default_rate = _DEFAULT_RATES.get(status, fmean(decided_by_part[part] or [0.5]))
        effects = (
            compute_design_effect(sampled_ids, sampled_group_sizes),
            compute_design_effect(session_ids, group_sizes),
        )
        strata.append(Stratum(len(session_ids), len(sampled_ids), counts[True], counts[None], default_rate, *effects))
    return strata


def plan_next_draw(
    rate: TrueRate, results: QuestionResults, sample: Sample, label_arguments: Sequence[str]
) -> TrueRate:
    """Size a draw that samples the unreached sessions as densely as the others, within limits on the new labels."""
    if not rate.unreached:
        return rate
    unreached_ids = set(results.session_ids).difference(sample.parts)
    proportional_count = math.ceil(rate.labelled * rate.unreached / (len(results.cases) - rate.unreached))
    target_count = min(max(proportional_count, _MIN_NEW_LABEL_COUNT), _MAX_NEW_LABEL_COUNT)
    # `results` may be only the test split, but `label` orders the whole selection.
    order = sorted({*results.session_ids, *results.population.origins}, key=get_sampling_key)
    new_count, unreached_count = 0, 0
    for sample_size, session_id in enumerate(order, 1):
        new_count += sample.labels.get(session_id) is None
        # Reaching a rare session would take many labels of the others.
        if unreached_count == target_count or new_count > 2 * _MAX_NEW_LABEL_COUNT:
            break
        if session_id in unreached_ids:
            unreached_count += 1
            command = [
                "kitaru-jev",
                "label",
                *label_arguments,
                "--question",
                results.name,
                "--sample",
                str(sample_size),
            ]
            rate = replace(rate, labels_to_draw=new_count, label_command=shlex.join(command))
    return rate
