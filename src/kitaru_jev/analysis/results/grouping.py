"""Group rows by question, and refuse to pool rows whose params, model or evaluator differ."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain

from kitaru_jev.analysis.results.contents import Content, ContentIndex
from kitaru_jev.analysis.results.model import UNJUDGED, Case, QuestionResults
from kitaru_jev.analysis.results.population import Population
from kitaru_jev.errors import InputError
from kitaru_jev.params.model_names import STAND_IN_MODEL, is_pinned, is_same_model, normalize_model_name
from kitaru_jev.params.questions import Noul
from kitaru_jev.storage.files.results import Row, Status
from kitaru_jev.text import format_decimal
from kitaru_jev.verdicts.details import RowDetails
from kitaru_jev.verdicts.rubric import Rubric

MISSING_FINDINGS_DETAILS = RowDetails(
    statements=(
        "The row has no per-finding probabilities: release 0.1.0 did not store them, or they cannot be decoded. "
        "Judge the session again with `kitaru-jev run --force`.",
    )
)


@dataclass(frozen=True)
class RowFilter:
    """Selects the rows to count. A session without a matching row counts as an error."""

    rubric: Rubric | None = None
    model: str | None = None
    evaluator: str | None = None
    questions: Sequence[str] = ()
    # The session metadata fields to retain for `--pair-by` and `--by`.
    pair_by: str | None = None
    by: str | None = None


@dataclass(frozen=True, eq=False)
class _Variant:
    """The provenance of a line; `is_row` is False for an error. Instances are interned, so they hash by identity."""

    rubric: Rubric | None
    model: str | None
    evaluator: str
    is_row: bool
    source_index: int
    has_findings: bool


# Parallel lists use less memory than a list of tuples, which may have a million items.
type _Entries = tuple[list[Case], list[_Variant], list[Content]]
# An ordered set of session ids per rubric. Those under None count for every question.
type _SessionIds = dict[Rubric | None, dict[str, None]]


def group_rows(
    sources: Iterable[Iterable[Row]], row_filter: RowFilter, population: Population, attempted: Sequence[str] = ()
) -> list[QuestionResults]:
    """Keep each session's last matching row per question. `attempted` sessions count even without a row.

    Finding-level results follow the results of all rows.
    """
    contents = ContentIndex(population, row_filter.pair_by, row_filter.by)
    entries, session_ids = _index_rows(list(sources), attempted, contents)
    rubric = row_filter.rubric
    metric_names = {
        question: metric
        for candidate in ([rubric] if rubric else filter(None, session_ids))
        for metric, question in candidate.finding_questions.items()
        if rubric or question not in entries
    }
    requested = [metric_names.get(name, name) for name in row_filter.questions]
    by_name = {}
    for name in _select_row_names(list(entries), rubric, requested):
        if entries and name not in entries:
            raise InputError(f"The results have no rows for question {name!r}. Judge it with `kitaru-jev run` first.")
        # With `--params`, every session counts for every question, whichever rubric it was judged with.
        id_sets = (ids for stored, ids in session_ids.items() if rubric or stored is None or name in stored.row_names)
        ids = dict.fromkeys(chain(*id_sets))
        by_name[name] = _build_results(name, entries.get(name, ([], [], [])), ids, row_filter, contents)
    selected = [results for name, results in by_name.items() if not requested or name in requested]
    selected = [_apply_thresholds(results, by_name) for results in selected] if rubric else selected
    selected += [_expand_findings(r) for r in selected if r.finding_question_name in metric_names]
    return [results for results in selected if not requested or results.name in row_filter.questions]


def find_wording_differences(first: Rubric, second: Rubric, name: str) -> list[str]:
    """List the params that differ for row `name`, ignoring thresholds and the model."""
    other_wording = second.get_wording(name)
    return [key for key, value in first.get_wording(name).items() if value != other_wording.get(key)]


def have_same_thresholds(first: Rubric, second: Rubric, name: str) -> bool:
    return first.get_hold_bands(name) == second.get_hold_bands(name)


def _index_rows(
    sources: Sequence[Iterable[Row]], attempted: Sequence[str], contents: ContentIndex
) -> tuple[dict[str, _Entries], _SessionIds]:
    """Index rows by name, and add them to `contents`. An error is indexed under every row name of its rubric."""
    session_ids: _SessionIds = {None: dict.fromkeys(attempted)}
    entries: defaultdict[str, _Entries] = defaultdict(lambda: ([], [], []))
    intern_variant, masks, has_several_sources = cache(_Variant), contents.population.source_masks, len(sources) > 1
    indexed_rows = ((source_index, row) for source_index, rows in enumerate(sources) for row in rows)
    for row_number, (source_index, row) in enumerate(indexed_rows, 1):
        rubric, details, is_row = row.rubric, row.details, row.error is None
        evaluator = f"{row.evaluator_name}@{row.evaluator_version}" if row.evaluator_name else row.package_version
        session_id = sys.intern(row.session_id.lower()) if row.session_id else f"{row.source} (result {row_number})"
        session_ids.setdefault(rubric, {})[session_id] = None
        if has_several_sources:
            masks[session_id] = masks.get(session_id, 0) | 1 << source_index
        case, content = Case.from_row(session_id, row), contents.add_row(session_id, row)
        variant = intern_variant(rubric, details.model, evaluator or "", is_row, source_index, bool(details.findings))
        for name in [row.name] if is_row else rubric.row_names if rubric else entries:
            cases, variants, row_contents = entries[name]
            cases.append(case)
            variants.append(variant)
            row_contents.append(content)
    return entries, session_ids


def _select_row_names(stored_names: list[str], rubric: Rubric | None, requested: list[str]) -> list[str]:
    """Return the `requested` names, or all by default, with the `applies_when` conditions that they depend on."""
    names = rubric.row_names if rubric else stored_names
    for name in requested:
        if name not in names:
            raise InputError(f"The results have no question {name!r}. Set --question to one of {names}.")
    conditions = {question.applies_when for name in requested if rubric and (question := rubric.get_question(name))}
    return [name for name in names if not requested or name in requested or name in conditions]


def _build_results(
    name: str, entries: _Entries, session_ids: Iterable[str], row_filter: RowFilter, contents: ContentIndex
) -> QuestionResults:
    matching = _filter_variants(name, set(entries[1]), row_filter)
    latest, variants, conflicts = _select_latest(entries, matching)
    row_variants = [variant for variant in variants if variant.is_row]
    rubrics = [row_filter.rubric] if row_filter.rubric else list({v.rubric: None for v in variants if v.rubric})
    models = sorted({normalize_model_name(v.model): v.model for v in row_variants if v.model}.values())
    _check_pooling(name, rubrics, models, sorted({variant.evaluator for variant in row_variants}))
    contents.check_rows(
        (case, content, (name, variant.rubric, variant.model, variant.evaluator))
        for case, variant, content in zip(*entries, strict=True)
        if variant in matching
    )
    if conflicts:
        raise InputError(
            f"The files disagree on question {name!r} for session {conflicts[0]}, so the result would depend on their "
            "order. Report on one of them, or use `kitaru-jev compare`."
        )
    model = models[0] if models else None
    cases = [latest.get(session_id) or Case(session_id, "errors") for session_id in session_ids]
    expected_model = _find_expected_model(model, rubrics, row_filter)
    # Pooled rubrics may differ in their calibration records, and a stale one must reach the gates.
    candidates = [
        QuestionResults(name, rubric, model, cases, contents.population, expected_model)
        for rubric in [*reversed(rubrics), None]
    ]
    results = max(candidates, key=lambda each: (bool(each.stale_calibration), bool(each.calibration)))
    return results if results.has_verdicts else results.with_cases(case.to_measured() for case in cases)


def _select_latest(entries: _Entries, matching: set[_Variant]) -> tuple[dict[str, Case], list[_Variant], list[str]]:
    """Return each session's last `matching` case, the variants in use, and the ids on which two sources conflict.

    A later row replaces an earlier one only within a source.
    """
    indexes_by_source: defaultdict[int, dict[str, int]] = defaultdict(dict)
    cases, variants, _ = entries
    for index, variant in enumerate(variants):
        if variant in matching:
            indexes_by_source[variant.source_index][cases[index].session_id] = index
    latest: dict[str, Case] = {}
    used_variants, conflicts = [], []
    for indexes in indexes_by_source.values():
        for session_id, index in indexes.items():
            if session_id in latest and _is_conflict(latest[session_id], cases[index]):
                conflicts.append(session_id)
            latest[session_id] = cases[index]
        # A source's errors determine its provenance only if it has no rows.
        distinct = list(dict.fromkeys(variants[index] for index in indexes.values()))
        used_variants += [variant for variant in distinct if variant.is_row] or distinct
    return latest, used_variants, conflicts


def _is_conflict(first: Case, second: Case) -> bool:
    """Whether two answers have different outcomes. The retry of an unjudged session is not a second answer."""
    if first.status in UNJUDGED or second.status in UNJUDGED:
        return False
    if first.details.findings and second.details.findings and first.score != second.score:
        return True
    return first.status != second.status and (first.score, first.value) != (second.score, second.value)


def _find_expected_model(model: str | None, rubrics: Sequence[Rubric], row_filter: RowFilter) -> str | None:
    """Return the requested model if it is not `model`, which answered."""
    if is_same_model(model, STAND_IN_MODEL):
        return None if is_same_model(row_filter.model, STAND_IN_MODEL) else "jev"
    pins = (rubric.params.model for rubric in rubrics if is_pinned(rubric.params.model))
    return next((pin for pin in pins if model and not is_same_model(pin, model)), None)


def _filter_variants(name: str, variants: set[_Variant], row_filter: RowFilter) -> set[_Variant]:
    """Return the `variants` that match `row_filter`. Raise InputError if it excludes all of jev's answers."""
    mismatches = {variant: _list_mismatches(name, variant, row_filter) for variant in variants}
    reasons = [fields for variant, fields in mismatches.items() if variant.model] or list(mismatches.values())
    if reasons and all(reasons):
        fix = "Only thresholds can change without asking jev again; use `kitaru-jev run` for anything else."
        if not row_filter.rubric and all("evaluator" in fields for fields in reasons):
            fix = "Pass that evaluator's params with --params."
        differences = ", ".join(sorted(set(chain(*reasons))))
        raise InputError(f"No row of question {name!r} matches: they differ in {differences}. {fix}")
    matching = {variant for variant in variants if not mismatches[variant]}
    if row_filter.rubric and not row_filter.rubric.params.model:
        # Params without `model` prefer the rows that were judged without one.
        return {variant for variant in matching if not (variant.rubric and variant.rubric.params.model)} or matching
    return matching


def _list_mismatches(name: str, variant: _Variant, row_filter: RowFilter) -> list[str]:
    """List the params and options in which `variant` differs from `row_filter`."""
    rubric, model, evaluator = variant.rubric, variant.model, variant.evaluator
    mismatches = []
    if row_filter.rubric and rubric:
        mismatches += find_wording_differences(row_filter.rubric, rubric, name) if name in rubric.row_names else ["id"]
        lacks_findings = model and not variant.has_findings and name in rubric.finding_questions
        if lacks_findings and not mismatches and not have_same_thresholds(row_filter.rubric, rubric, name):
            mismatches.append("threshold (they have no per-finding probabilities, as in release 0.1.0)")
    if model and not _matches_model(model, rubric, row_filter):
        mismatches.append(f"model ({model} answered)")
    if variant.is_row and row_filter.evaluator not in (None, evaluator, evaluator.partition("@")[0]):
        mismatches.append("evaluator")
    return mismatches


def _matches_model(model: str, stored_rubric: Rubric | None, row_filter: RowFilter) -> bool:
    if row_filter.model and not is_same_model(row_filter.model, model):
        return False
    pin = row_filter.rubric.params.model if row_filter.rubric else None
    if not pin or is_same_model(row_filter.model, STAND_IN_MODEL):
        return True
    return is_same_model(pin, model) or is_same_model(pin, stored_rubric.params.model if stored_rubric else None)


def _check_pooling(name: str, rubrics: list[Rubric], models: list[str], evaluators: list[str]) -> None:
    prefix = f"Cannot pool the rows of question {name!r}: they come from"
    for rubric in rubrics[1:]:
        differences = ", ".join(find_wording_differences(rubric, rubrics[0], name))
        if differences or not have_same_thresholds(rubric, rubrics[0], name):
            raise InputError(f"{prefix} params that differ in {differences or 'thresholds'}. Choose with --params.")
    if len(models) > 1:
        raise InputError(f"{prefix} the models {' and '.join(models)}. Choose with --model.")
    if len(evaluators) > 1:
        raise InputError(f"{prefix} the evaluators {' and '.join(evaluators)}. Choose with --evaluator.")


def _apply_thresholds(results: QuestionResults, by_name: dict[str, QuestionResults]) -> QuestionResults:
    """Decide the cases again under the thresholds of `results.rubric`, including those of the question's condition."""
    if results.finding_question_name:
        return _recompute_metric(results)
    if results.question and results.question.applies_when:
        condition = by_name[results.question.applies_when]
        assert isinstance(condition.question, Noul)
        # A new condition can only hold more cases, because a not-applicable row has no stored probability.
        decide = condition.question.decide
        held_ids = {
            case.session_id for case in condition.cases if case.score is not None and decide(case.score) is None
        }
        results = results.with_cases(case.to_held() if case.session_id in held_ids else case for case in results.cases)
    if question := results.adjustable_question:
        results = results.with_cases(case.apply_thresholds(question) for case in results.cases)
    return results


def _recompute_metric(metric: QuestionResults) -> QuestionResults:
    """Recompute each session's rate from its findings' probabilities, under the threshold of `metric.rubric`."""

    def recompute_case(case: Case) -> Case:
        assert metric.rubric
        rate = None if case.score is None else metric.rubric.recompute_rate(metric.name, case.score, case.details)
        if rate is None or (rate.passed and not case.can_pass):
            return case
        status: Status = "measured" if rate.passed is None else "passed" if rate.passed else "failed"
        return case._replace(status=status, score=rate.score, details=rate.details)

    return metric.with_cases(map(recompute_case, metric.cases))


def _expand_findings(metric: QuestionResults) -> QuestionResults:
    """Return the finding-level results of `metric`, which must be a rate of accepted findings."""
    results = replace(metric, name=metric.finding_question_name or "")
    question = results.adjustable_question
    assert question is not None

    @cache
    def decide(p_yes: float | None, can_pass: bool, is_decoded: bool) -> tuple[Status, RowDetails]:
        status, reason = _decide_finding(question, p_yes, can_pass, is_decoded)
        return status, RowDetails(statements=(reason,))

    def iter_cases(case: Case) -> Iterator[Case]:
        # A session with unknown findings remains one case, so that it is still counted.
        if case.status in UNJUDGED:
            yield case
        elif case.score is not None and not case.details.findings:
            yield Case(case.session_id, "unavailable", details=MISSING_FINDINGS_DETAILS)
        for finding_id, p_yes, can_pass in case.details.findings:
            (status, details), is_asked = decide(p_yes, can_pass, case.details.is_decoded), p_yes is not None
            yield Case(case.session_id, status, p_yes, None, details, can_pass and is_asked, is_asked, None, finding_id)

    return results.with_cases(finding for case in metric.cases for finding in iter_cases(case))


def _decide_finding(question: Noul, p_yes: float | None, can_pass: bool, is_decoded: bool) -> tuple[Status, str]:
    if p_yes is None:
        return "not_applicable", "The question was not asked."
    if not can_pass:
        return "failed", "all the evidence that it cites is missing" if is_decoded else "its row cannot be decoded"
    probability = f"p({question.pass_when})={format_decimal(question.get_pass_probability(p_yes))}"
    threshold = format_decimal(question.get_hold_band()[1])
    if question.decide(p_yes):
        return "passed", f"{probability} is at or above {threshold}"
    return "failed", f"{probability} is below {threshold}"
