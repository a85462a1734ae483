"""The view of a report: true failure rates, the worst failures, then each question's tables."""

from collections.abc import Sequence

from kitaru_jev.analysis.question_report import CaseOutcome, QuestionReport
from kitaru_jev.analysis.report import Report
from kitaru_jev.analysis.results.model import UNDECIDED, UNJUDGED, Case, QuestionResults
from kitaru_jev.analysis.true_rate import TrueRate
from kitaru_jev.params.questions import Noul
from kitaru_jev.render.views import formatting
from kitaru_jev.render.views.blocks import MAX_LISTED_ITEMS, Block, CaseCell, Heading, Item, Table, Verbatim
from kitaru_jev.render.views.calibrated_limits import build_limit_notes
from kitaru_jev.render.views.formatting import format_key, format_rate, format_true_rate, group_by
from kitaru_jev.render.views.slices import build_slice_blocks, select_top_slices
from kitaru_jev.storage.files.results import STATUSES
from kitaru_jev.text import format_count, format_decimal, truncate_middle

_MAX_LISTED_CASES = 3
_MAX_ERROR_LENGTH = 240
_REVIEW_OUTCOMES: tuple[CaseOutcome, ...] = ("false_passes", "false_failures", *UNDECIDED)
_SCORED_OUTCOMES: tuple[CaseOutcome, ...] = ("correct_passes", "correct_failures", "false_passes", "false_failures")


def build_report_blocks(report: Report, show_command: str | None) -> list[Block]:
    blocks = formatting.build_population_blocks(report.population)
    for headline, sample_note, command in list_true_rates(report):
        blocks += [Heading(headline), sample_note, *([Verbatim(f"  {command}")] if command else [])]
    for question in report.questions:
        if failures := question.failures:
            title = f"{question.results.name}: {len(failures):,} of {format_count(question.attempted, 'case')} failed"
            blocks += [Heading(title), *_list_first_cases(question, failures)]
    if show_command and any(question.failures for question in report.questions):
        blocks += [Heading("To read them"), Verbatim(f"  {show_command}")]
    for question in report.questions:
        blocks += [
            Heading(f"{question.results.name}: {format_subtitle(question)}"),
            *build_count_blocks(question),
            *build_caveats([question]),
            *build_limit_notes(report.calibrated_limits.get(question.results.name)),
            *build_label_tables(question),
            *build_measurement_notes(question),
            *build_answer_tables(question),
            *build_confusion_tables(question),
            *formatting.build_label_notes(question.labels),
        ]
        if slicing := report.slicings.get(question.results.name):
            blocks += build_slice_blocks(slicing, select_top_slices(slicing, MAX_LISTED_ITEMS))
        for outcome, cases in group_cases_to_review(question).items():
            if cases and outcome not in ("failed", "held"):
                blocks.append(f"{format_key(outcome).capitalize()} ({len(cases):,}):")
                blocks += _list_first_cases(question, question.results.sort_worst_first(cases))
    return blocks + formatting.build_gates_blocks(report.gates)


def format_subtitle(report: QuestionReport) -> str:
    model = f", answered by {report.results.model}" if report.results.model else ""
    return format_count(report.attempted, "case") + model


def list_true_rates(report: Report) -> list[tuple[str, str, str | None]]:
    """Return each true failure rate's headline, a description of its sample, and any command that completes it."""
    rates = {question.results.name: question.true_rate for question in report.questions if question.true_rate}
    return [
        (
            f"{name}: true failure rate {format_true_rate(rate)}",
            _describe_sample(rate),
            rate.label_command,
        )
        for name, rate in rates.items()
    ]


def build_caveats(reports: Sequence[QuestionReport]) -> list[str]:
    """Return one warning for all `reports` without a true rate, since their verdicts are not the failure rate."""
    affected = [
        report
        for report in reports
        if not report.true_rate and report.coverage.total and report.results.unit.is_one_per_session
    ]
    if not affected:
        return []
    names = ", ".join(report.results.name for report in affected)
    subject = f"The counts of {names}" if any(report.true_rate for report in reports) else "These"
    undecided = sum(report.statuses[status] for report in affected for status in UNDECIDED)
    attempted = sum(report.attempted for report in affected)
    advice = "To estimate the true failure rate, label a random sample with `kitaru-jev label`."
    if any(report.labels.drawn for report in affected):
        advice = "The labels are not a random sample of these sessions: run `kitaru-jev label` on this selection."
    elif any(report.labels.after_verdict for report in affected):
        advice = "There is no true failure rate, because the random sample was answered after its sessions were judged."
    if any(report.results.population.has_unread_answers for report in affected):
        advice += " To count answers given in Kitaru's dashboard, add --kitaru-labels."
    return [f"{subject} are jev's verdicts, with {undecided:,} of {attempted:,} undecided. {advice}"]


def build_count_blocks(report: QuestionReport) -> list[Block]:
    always_listed = ("passed", "failed", "held") if report.coverage.total else ()
    statuses = (status for status in STATUSES if report.statuses[status] or status in always_listed)
    outcomes = ", ".join(f"{report.statuses[status]:,} {format_key(status)}" for status in statuses)
    return [*([f"Outcomes: {outcomes}."] if outcomes else []), *build_rate_tables(report)]


def build_rate_tables(report: QuestionReport) -> list[Table]:
    """Count the verdicts against the labels, then list the rates. Only a rate gets an interval, never a count."""
    passed = [case for case in report.results.cases if case.status == "passed"]
    rates = [
        ("pass rate", "applicable", report.pass_rate, "passed", passed),
        ("coverage", "applicable", report.coverage, "decided", passed + report.failures),
    ]
    tables = []
    if accuracy := report.accuracy:
        scored = {format_key(outcome): report.by_outcome[outcome] for outcome in _SCORED_OUTCOMES}
        if any(scored.values()):
            counts = [(name, CaseCell(len(cases), name, cases)) for name, cases in scored.items()]
            tables.append(Table(["against labels", "cases"], counts))
        rates += [
            ("false-pass rate", "labelled fail", accuracy.false_pass_rate, "false passes", scored["false passes"]),
            ("false-fail rate", "labelled pass", accuracy.false_fail_rate, "false failures", scored["false failures"]),
        ]
    if (answers := report.measurements.answers) and answers.accuracy.total:
        get_label = report.labels.get_label
        agreed = [case for answer, cases in answers.cases.items() for case in cases if get_label(case).answer == answer]
        rates.append(("accuracy", "with a labelled answer", answers.accuracy, "agreed", agreed))
    rows = [
        (name, denominator, CaseCell(format_rate(rate), title, cases))
        for name, denominator, rate, title, cases in rates
        if rate.total
    ]
    return [*tables, Table(["rate", "of the cases", "value (95% interval)"], rows)] if rows else tables


def build_label_tables(report: QuestionReport) -> list[Table]:
    """Cross-tabulate labels and statuses, if any case has a label."""
    if not report.accuracy or report.accuracy.by_label.keys() <= {"unlabelled"}:
        return []
    get_label = report.labels.get_label
    groups = group_by(report.results.cases, lambda case: (get_label(case).kind, case.status))
    statuses = [status for status in STATUSES if report.statuses[status]]
    rows = []
    for kind in report.accuracy.by_label:
        cells = {f"{format_key(status)}, with the label {kind}": groups[kind, status] for status in statuses}
        rows.append([kind, *(CaseCell(len(cases), title, cases) for title, cases in cells.items())])
    return [Table(["label", *map(format_key, statuses)], rows)]


def build_answer_cells(report: QuestionReport) -> dict[str, CaseCell]:
    groups = report.measurements.answers.cases if report.measurements.answers else {}
    return {answer: CaseCell(len(cases), f"answered {answer}", cases) for answer, cases in groups.items()}


def build_answer_tables(report: QuestionReport) -> list[Table]:
    return [Table(["jev's answer", "cases"], rows)] if (rows := list(build_answer_cells(report).items())) else []


def build_confusion_tables(report: QuestionReport) -> list[Table]:
    if not (answers := report.measurements.answers) or not answers.confusion:
        return []
    get_label = report.labels.get_label
    groups = {answer: group_by(cases, lambda case: get_label(case).answer) for answer, cases in answers.cases.items()}
    rows = [
        (expected, answer, CaseCell(count, f"answered {answer}, labelled {expected}", groups[answer][expected]))
        for expected, counts in answers.confusion.items()
        for answer, count in counts.items()
    ]
    return [Table(["labelled answer", "jev's answer", "cases"], rows)]


def build_measurement_notes(report: QuestionReport) -> list[str]:
    measurements, long_context = report.measurements, report.build_long_context_report()
    forecasts = measurements.forecasts
    means = {
        "Mean p(yes)" if forecasts else "Mean": measurements.mean,
        "Mean absolute error": measurements.mean_absolute_error,
    }
    notes = [format_long_context_note(long_context)] if long_context else []
    for name, mean in means.items():
        if mean and mean.count:
            notes.append(f"{name}: {mean.value:.3f} over {format_count(mean.count, 'case')}.")
    if forecasts and forecasts.pairs:
        notes.append(
            f"Brier score {forecasts.brier:.4f} and calibration error {forecasts.calibration_error:.4f}, "
            f"over {format_count(len(forecasts.pairs), 'labelled case')}."
        )
    return notes


def format_long_context_note(report: QuestionReport) -> str:
    parts = [f"{report.statuses[status]:,} {format_key(status)}" for status in STATUSES if report.statuses[status]]
    if report.accuracy:
        rates = {"false-pass": report.accuracy.false_pass_rate, "false-fail": report.accuracy.false_fail_rate}
        parts += [f"{name} rate {format_rate(rate)}" for name, rate in rates.items() if rate.total]
    cases = format_count(report.attempted, "case")
    return f"Asked with long context, which is less accurate: {cases}; {', '.join(parts)}."


def group_cases_to_review(report: QuestionReport) -> dict[str, list[Case]]:
    """Return the failed, misjudged and undecided cases, under their keys in `--json`."""
    groups = {"failed": report.failures}
    groups.update((outcome, report.by_outcome.get(outcome, [])) for outcome in _REVIEW_OUTCOMES)
    if report.accuracy:
        groups["failures_judged_not_applicable"] = report.accuracy.failures_judged_not_applicable
    return groups


def _describe_sample(rate: TrueRate) -> str:
    sentences = [f"Estimated from {format_count(rate.labelled, 'randomly sampled label')}, with 95% confidence."]
    if unknown_count := rate.uncertain + rate.passed_over:
        sessions = format_count(unknown_count, "sampled session")
        sentences.append(f"The interval allows for {sessions} with a missing, uncertain or disputed label.")
    if rate.imputed:
        effect = "the estimate assumes a rate for them" if rate.is_estimate_supported else "there is no point estimate"
        sessions = format_count(rate.imputed, "session")
        sentences.append(f"With neither a verdict nor a label for {sessions}, {effect}. Judge or label them.")
    if rate.unreached:
        sessions = format_count(rate.unreached, "session")
        sentences.append(
            f"No draw covered {sessions}: the estimate uses jev's verdicts for them, and the interval allows any rate."
        )
    elif rate.more_labels_to_halve:
        sentences.append(f"About {rate.more_labels_to_halve:,} more labels would halve the interval.")
    elif not unknown_count:
        sentences.append("Labelling all the rest would not halve the interval.")
    if rate.passed_over:
        sentences.append(f"`kitaru-jev label` on this selection asks first about the {rate.passed_over:,} unlabelled.")
    if rate.labels_to_draw:
        sentences.append(f"Draw {format_count(rate.labels_to_draw, 'more label')} to cover every session:")
    return " ".join(sentences)


def _list_first_cases(report: QuestionReport, cases: Sequence[Case]) -> list[Block]:
    """List the first `_MAX_LISTED_CASES` of `cases` and count the rest. Hidden test-split cases are only counted."""
    hidden_ids = report.hidden_session_ids
    visible_cases = [case for case in cases if case.session_id not in hidden_ids]
    blocks: list[Block] = [_build_case_item(report.results, case) for case in visible_cases[:_MAX_LISTED_CASES]]
    remainders = {"more": len(visible_cases) - len(blocks), "hidden in the test split": len(cases) - len(visible_cases)}
    remainder = ", and ".join(f"{count:,} {name}" for name, count in remainders.items() if count)
    return [*blocks, f"  {'and ' if blocks else ''}{remainder}"] if remainder else blocks


def _build_case_item(results: QuestionResults, case: Case) -> Item:
    title = [part for part in (results.get_session_name(case), case.key, _format_answer(results, case)) if part]
    if case.status in UNJUDGED:
        return Item(title, truncate_middle(case.note or "No matching row.", _MAX_ERROR_LENGTH))
    return Item(title, f'"{case.locations[0].quote}"' if case.locations else "")


def _format_answer(results: QuestionResults, case: Case) -> str:
    """Use the stored score, because the explanation names the thresholds that applied when the row was written."""
    if case.score is None:
        return ""
    if case.value is not None:
        return f"{case.value} ({format_decimal(case.score)})"
    return f"p(yes)={format_decimal(case.score)}" if isinstance(results.question, Noul) else f"score={case.score:.2f}"
