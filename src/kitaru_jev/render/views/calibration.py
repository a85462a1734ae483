"""The view of a calibration: each question's thresholds, and the evidence for them."""

from collections.abc import Sequence

from kitaru_jev.analysis.calibration import Calibration, QuestionCalibration, ThresholdChoice
from kitaru_jev.analysis.gates import Gate
from kitaru_jev.render.views import formatting
from kitaru_jev.render.views.blocks import Block, Heading
from kitaru_jev.render.views.formatting import ERROR_NAMES
from kitaru_jev.render.views.report import build_count_blocks, format_long_context_note
from kitaru_jev.text import format_count, format_decimal


def build_calibration_blocks(calibration: Calibration, gates: Sequence[Gate]) -> list[Block]:
    blocks = formatting.build_population_blocks(calibration.population)
    blocks += [block for question in calibration.questions for block in _build_question_blocks(question)]
    blocks += [f"{name} has no labels, and keeps its thresholds." for name in calibration.unlabelled]
    return blocks + formatting.build_gates_blocks(gates)


def _build_question_blocks(question: QuestionCalibration) -> list[Block]:
    results = question.results
    describe = _describe_single_threshold if results.unit.has_single_threshold else _describe_threshold_pair
    blocks: list[Block] = [Heading(results.name), *describe(question)]
    needed_count = max(side.more_random_labels_needed or 0 for side in (question.pass_side, question.fail_side))
    if needed_count and needed_count > (count := question.labels.count_unsampled(results.session_ids)):
        blocks.append(f"The results have only {format_count(count, 'session')} left to label. Judge more sessions.")
    if question.long_context:
        blocks.append(format_long_context_note(question.long_context))
        blocks.append("These cases did not affect the thresholds, and no bound covers them.")
    blocks += formatting.build_label_notes(question.labels)
    if question.test:
        blocks += ["On the test cases:", *build_count_blocks(question.test)]
    return blocks


def _describe_threshold_pair(question: QuestionCalibration) -> list[str]:
    lines = []
    for parameter, label, choice in ("pass_at", "fail", question.pass_side), ("fail_at", "pass", question.fail_side):
        errors = f"{choice.errors:,} wrong of {format_count(choice.cases, 'case')} labelled {label}"
        if choice.threshold is None:
            lines.append(_format_missing_threshold(parameter, errors, label, choice, "labels"))
        else:
            bound = f"the {ERROR_NAMES[label]} rate is at most {choice.upper_bound:.4f} with 95% confidence"
            lines.append(f"{parameter} {format_decimal(choice.threshold)}: {errors}, so {bound}.")
    if question.dev:
        coverage = question.dev.coverage
        advice = " These thresholds hold most cases: reword the question." * (2 * coverage.count < coverage.total)
        lines.append(f"Coverage on the dev cases: {formatting.format_rate(coverage)}.{advice}")
    return lines


def _describe_single_threshold(question: QuestionCalibration) -> list[str]:
    lines = []
    for direction, label, choice in ("or more", "fail", question.pass_side), ("or less", "pass", question.fail_side):
        errors = f"{choice.errors:,} wrong of {format_count(choice.cases, 'session')} with a finding labelled {label}"
        if choice.threshold is None:
            lines.append(_format_missing_threshold("threshold", errors, label, choice, "sessions"))
        else:
            bound = f"the {ERROR_NAMES[label]} rate within {choice.limit:g}"
            lines.append(f"{format_decimal(choice.threshold)} {direction} keeps {bound}: {errors}.")
    if question.dev and question.threshold:
        statuses, by_outcome = question.dev.statuses, question.dev.by_outcome
        lines.append(
            f"threshold {format_decimal(question.threshold)} keeps each limit with 95% confidence. "
            f"Of the dev findings, it accepts {statuses['passed']:,} ({len(by_outcome['false_passes']):,} wrongly) "
            f"and rejects {statuses['failed']:,} ({len(by_outcome['false_failures']):,} wrongly)."
        )
    elif question.pass_side.threshold and question.fail_side.threshold:
        lines.append("No threshold does both. Label more sessions, loosen a limit, or reword the question.")
    return lines


def _format_missing_threshold(parameter: str, errors: str, label: str, choice: ThresholdChoice, unit: str) -> str:
    return (
        f"No {parameter}: {errors} cannot bound the {ERROR_NAMES[label]} rate by {choice.limit:g}. "
        f"It needs at least {choice.more_cases_needed:,} more in the dev split, "
        f"which is about {choice.more_random_labels_needed or 0:,} more {unit} sampled at random."
    )
