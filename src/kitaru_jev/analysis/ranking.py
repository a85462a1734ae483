"""Rank the wordings of a question by their Brier score on the dev labels."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from kitaru_jev.analysis.label_matching import LabelSource, QuestionLabels
from kitaru_jev.analysis.results.model import DECIDED, Case, PopulationSummary, QuestionResults
from kitaru_jev.analysis.statistics import inference
from kitaru_jev.analysis.statistics.inference import Difference, Forecast, Rate
from kitaru_jev.errors import InputError
from kitaru_jev.labels.splits import get_case_session_id


@dataclass(frozen=True)
class RankedVariant:
    """`difference` is the wording's Brier score minus the best one's, and None for the best."""

    results: str
    model: str | None
    brier: float
    auroc: float | None
    coverage: Rate
    false_pass_rate: Rate
    false_fail_rate: Rate
    unanswered: int
    difference: Difference | None

    @property
    def is_worse(self) -> bool:
        return self.difference is not None and self.difference.low > 0


@dataclass(frozen=True)
class QuestionRanking:
    entries: list[RankedVariant]
    groups: int
    labels: QuestionLabels
    not_asked_in: list[str]


@dataclass(frozen=True)
class Ranking:
    questions: dict[str, QuestionRanking]
    # The reason for each question that has no ranking.
    unranked: dict[str, str]
    population: PopulationSummary


class _UnrankableError(Exception):
    """One question cannot be ranked; the others may be."""


def rank_wordings(runs: Mapping[str, Sequence[QuestionResults]], label_source: LabelSource) -> Ranking:
    """Rank each question across `runs`, which is keyed by display name.

    Raise if no question can be ranked, unless there are two runs, which still have a comparison.
    """
    wordings_by_name: defaultdict[str, dict[str, QuestionResults]] = defaultdict(dict)
    for run, questions in runs.items():
        for results in questions:
            if not results.finding_question_name:  # a metric is ranked by its question
                wordings_by_name[results.name][run] = results
    ranked, unranked = {}, {}
    for name, wordings in wordings_by_name.items():
        try:
            ranked[name] = _rank_question(wordings, label_source, [run for run in runs if run not in wordings])
        except _UnrankableError as error:
            unranked[name] = str(error)
    if not ranked and len(runs) > 2:
        reasons = (f"{name}: {reason}." for name, reason in unranked.items())
        raise InputError(" ".join(["No question can be ranked.", *reasons]))
    population = PopulationSummary.from_results([results for run in runs.values() for results in run])
    return Ranking(ranked, unranked, population)


def _rank_question(
    wordings: Mapping[str, QuestionResults], label_source: LabelSource, not_asked_in: list[str]
) -> QuestionRanking:
    if len(wordings) < 2:
        raise _UnrankableError(f"only {next(iter(wordings))} asks it, and wordings must share an id")
    if not all(results.adjustable_question for results in wordings.values()):
        raise _UnrankableError("only a noul question with pass_when stores the probability that a Brier score needs")
    by_run = {run: {case.key: case for case in results.cases} for run, results in wordings.items()}
    # A case that is missing from a run counts as an error in it.
    defaults = {
        key: Case(c.session_id, "errors", finding=c.finding) for run in by_run for key, c in by_run[run].items()
    }
    labels = {
        run: label_source.match_labels(wordings[run].with_cases((defaults | by_run[run]).values())) for run in wordings
    }
    labelled_keys = {key for each in labels.values() for key in each.by_case}
    changed_keys = {key for key in labelled_keys if _has_changed(get_case_session_id(key), wordings.values())}
    if changed_keys and changed_keys == labelled_keys:
        raise _UnrankableError(
            "every labelled session has different content in these runs, and wordings must judge the same content"
        )
    is_failure = _merge_labels(wordings, labels, changed_keys)
    if not is_failure:
        causes = [bias.removesuffix(".") for each in labels.values() for bias in each.describe_biases()][:1]
        if any(each.selected for each in labels.values()) and not causes:
            causes.append("Labels selected by verdict do not count")
        if changed_keys or any(each.other_content for each in labels.values()):
            causes.append("Labels count only for the content that was labelled, which every run must have judged")
        raise _UnrankableError(". ".join(["none of these sessions has a dev label of pass or fail", *causes]))
    if not any(all(key in cases for cases in by_run.values()) for key in is_failure):
        raise _UnrankableError("no labelled session is in every run, and wordings must judge the same sessions")
    cases = {run: [by_run[run].get(key, defaults[key]) for key in is_failure] for run in wordings}
    forecasts = {run: [_make_forecast(wordings[run], c, is_failure[c.key]) for c in cases[run]] for run in wordings}
    groups = [label_source.splits.get_group(key) for key in is_failure]
    scores = {run: _compute_group_brier_scores(forecasts[run], groups) for run in wordings}

    def build_entry(run: str, difference: Difference | None = None) -> RankedVariant:
        failing = [case.status for case in cases[run] if is_failure[case.key]]
        passing = [case.status for case in cases[run] if not is_failure[case.key]]
        return RankedVariant(
            results=run,
            model=wordings[run].model,
            brier=fmean(scores[run]),
            auroc=inference.compute_auroc(forecasts[run]),
            coverage=inference.compute_rate(sum(case.status in DECIDED for case in cases[run]), len(is_failure)),
            false_pass_rate=inference.compute_rate(failing.count("passed"), len(failing)),
            false_fail_rate=inference.compute_rate(passing.count("failed"), len(passing)),
            unanswered=sum(case.score is None for case in cases[run]),
            difference=difference,
        )

    best, *others = sorted(wordings, key=lambda run: fmean(scores[run]))
    # The labels selected `best`, so each interval must hold against every other wording (Gupta's subset selection).
    entries = [build_entry(best)]
    for run in others:
        differences = [a - b for a, b in zip(scores[run], scores[best], strict=True)]
        entries.append(build_entry(run, inference.compute_bounded_mean(differences, interval_count=len(others))))
    return QuestionRanking(entries, len(scores[best]), labels[best], not_asked_in)


def _has_changed(session_id: str, runs: Iterable[QuestionResults]) -> bool:
    return len({results.population.get_origin(session_id).digest for results in runs} - {None}) > 1


def _merge_labels(
    wordings: Mapping[str, QuestionResults], labels_by_run: Mapping[str, QuestionLabels], changed_keys: Container[str]
) -> dict[str, bool]:
    """Map each scorable case's key to whether it is labelled fail, which must not depend on the wording."""
    is_failure, name = {}, next(iter(wordings.values())).name
    pass_when_values = {results.question.pass_when for results in wordings.values() if results.question}
    for key in next(iter(labels_by_run.values())).by_case:
        if key in changed_keys or any(key not in labels.by_case for labels in labels_by_run.values()):
            continue
        run_by_kind = {labels.by_case[key].kind: run for run, labels in labels_by_run.items()}
        if "n/a" in run_by_kind:
            continue
        if len(run_by_kind) > 1:
            # Otherwise a run without this session's digest matched the labels of other content.
            if len(pass_when_values) == 1 or not run_by_kind.keys() >= {"pass", "fail"}:
                continue
            interpretations = " and ".join(f"{kind} for {run}" for kind, run in run_by_kind.items())
            raise InputError(
                f"The wordings of {name!r} differ in pass_when, so the yes or no label of session {key} is ambiguous: "
                f"it counts as {interpretations}. Write that column's labels as pass and fail."
            )
        if run_by_kind.keys() & {"pass", "fail"}:
            is_failure[key] = "fail" in run_by_kind
    return is_failure


def _make_forecast(results: QuestionResults, case: Case, is_failure: bool) -> Forecast:
    """Forecast failure. A case without a score gets the worst probability, so that not answering never helps."""
    assert results.adjustable_question
    if case.score is None:
        return float(not is_failure), is_failure
    return float(1 - results.adjustable_question.get_pass_probability(case.score)), is_failure


def _compute_group_brier_scores(forecasts: Sequence[Forecast], groups: Sequence[str]) -> list[float]:
    by_group: defaultdict[str, list[Forecast]] = defaultdict(list)
    for group, forecast in zip(groups, forecasts, strict=True):
        by_group[group].append(forecast)
    return list(map(inference.compute_brier_score, by_group.values()))
