"""The outcome counts of a run, or of loaded results."""

from collections import Counter
from collections.abc import Mapping, Sequence

from kitaru_jev.errors import REDUCE_STATE_HINT
from kitaru_jev.render.views.blocks import Block, Table, format_list
from kitaru_jev.render.views.formatting import build_population_blocks, format_key, group_by
from kitaru_jev.storage.files.results import STATUSES, Status
from kitaru_jev.text import format_count
lazy from kitaru_jev.analysis.results.model import PopulationSummary, QuestionResults
lazy from kitaru_jev.runs.summary import RunSummary


def build_outcome_table(names: Sequence[str], counts: Counter[tuple[str, Status]]) -> Table:
    """Build one row per question in `names`, from `counts` by question and status."""
    visible = {"passed", "failed", "held", *(status for _, status in counts)}
    statuses = [status for status in STATUSES if status in visible]
    rows = [[name, *(counts[name, status] for status in statuses)] for name in names]
    return Table(["question", *map(format_key, statuses)], rows)


def build_results_blocks(questions: Sequence[QuestionResults], errors: Mapping[str, str]) -> list[Block]:
    counts = Counter((results.name, case.status) for results in questions for case in results.cases)
    sessions_by_error = group_by(errors, lambda session_id: errors[session_id])
    return [
        *build_population_blocks(PopulationSummary.from_results(questions)),
        build_outcome_table([results.name for results in questions], counts),
        *build_error_blocks(dict(list(sessions_by_error.items())[:10])),
    ]


def build_run_blocks(summary: RunSummary) -> list[Block]:
    names, models = summary.rubric.row_names, f" by {' and '.join(sorted(summary.models))}" if summary.models else ""
    blocks: list[Block] = [
        build_outcome_table(names, summary.statuses),
        f"Sessions: {format_session_counts(summary)}. {summary.input_tokens:,} tokens read{models}, "
        f"${summary.cost_usd:.4f} at jev's list price.",
    ]
    if count := summary.session_counts["in_progress"]:
        blocks.append(f"Skipped {format_count(count, 'session')} in progress, which a gate counts as unjudged.")
    if count := max((summary.statuses[name, "unavailable"] for name in names), default=0):
        hint = "" if summary.rubric.params.long_context else 'Set long_context to "auto" to read up to 262k tokens. '
        blocks.append(
            f"{format_count(count, 'session')} got no verdict, being too large for jev. {hint}"
            f"{REDUCE_STATE_HINT}: `kitaru-jev check` says what would fit."
        )
    blocks += build_error_blocks(summary.sessions_by_error)
    if (writer := summary.writer) and writer.replaced_count:
        blocks.append(f"{format_count(writer.replaced_count, 'earlier row')} moved to {writer.replaced_path}.")
    return blocks


def format_session_counts(summary: RunSummary) -> str:
    counts = summary.session_counts.items()
    return ", ".join(f"{count:,} {format_key(outcome)}" for outcome, count in counts if count or outcome == "judged")


def build_error_blocks(sessions_by_error: Mapping[str, Sequence[str]]) -> list[Block]:
    return [block for error, ids in sessions_by_error.items() for block in (error, *format_list("  Sessions", ids))]
