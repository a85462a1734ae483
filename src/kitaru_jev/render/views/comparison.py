"""The views of a comparison between two runs, and of a ranking of question variants."""

from collections.abc import Mapping, Sequence

from kitaru_jev.analysis.comparison import Comparison, Flip, QuestionComparison, get_pair_status
from kitaru_jev.analysis.ranking import QuestionRanking, RankedVariant, Ranking
from kitaru_jev.analysis.results.model import Case
from kitaru_jev.render.views import formatting
from kitaru_jev.render.views.blocks import MAX_LISTED_ITEMS, Block, CaseCell, Heading, Table, format_cell
from kitaru_jev.text import format_count, to_single_line

# The cases of each (status before, status after). Only the HTML page needs them, for its links.
type Transitions = Mapping[tuple[str, str], Sequence[Case]]
TRANSITION_COLUMNS = "both passed", "both failed", "fixed", "broken"
_BRIER_DIFFERENCE_FORMAT = "{:+.4f} ({:+.4f} to {:+.4f})"


def build_comparison_blocks(comparison: Comparison, ranking: Ranking | None = None) -> list[Block]:
    blocks = build_runs_blocks(comparison) + (build_ranking_blocks(ranking) if ranking else [])
    for question in comparison.questions:
        blocks += [
            Heading(f"{question.name}: {format_pair_count(question)}"),
            Table(TRANSITION_COLUMNS, [build_transition_cells(question, {})]),
            *build_significance_blocks(question, {}),
            *_build_flip_blocks(question.flips),
        ]
        if question.hidden_flip_count:
            blocks.append(f"{format_count(question.hidden_flip_count, 'changed session')} hidden in the test split.")
    return blocks + formatting.build_gates_blocks(comparison.gates)


def build_runs_blocks(comparison: Comparison) -> list[Block]:
    return [
        *formatting.build_population_blocks(comparison.before, "Covered before"),
        *formatting.build_population_blocks(comparison.after, "Covered after"),
        *(f"{name} is only in the second run." for name in comparison.only_after),
    ]


def format_pair_count(question: QuestionComparison) -> str:
    return f"{format_count(question.pairs, 'pair')} with a verdict in both runs"


def build_transition_cells(question: QuestionComparison, transitions: Transitions) -> list[CaseCell]:
    counts = {
        ("passed", "passed"): question.both_passed,
        ("failed", "failed"): question.both_failed,
        ("failed", "passed"): question.fixed,
        ("passed", "failed"): question.regressions.broken,
    }
    return [
        CaseCell(count, title, transitions.get(statuses, ()))
        for title, (statuses, count) in zip(TRANSITION_COLUMNS, counts.items(), strict=True)
    ]


def build_significance_blocks(question: QuestionComparison, transitions: Transitions) -> list[Block]:
    """Return the McNemar test's result, its confounders, and the pairs that it excludes."""
    blocks: list[Block] = []
    if change := question.difference:
        blocks.append(
            f"Change in pass rate: {change.value:+.1%} (95% interval {change.low:+.1%} to {change.high:+.1%}). "
            f"Exact McNemar p = {question.p_value:.4g}."
        )
    if question.differs_in:
        differences = ", ".join(question.differs_in)
        blocks.append(f"The runs differ in {differences}, so a change may come from the judge and not the agent.")
    rows = []
    for (before, after), count in question.left_out.items():
        title = formatting.format_key(f"{before} -> {after}")
        rows.append((title, CaseCell(count, title, transitions.get((before, after), ()))))
    return [*blocks, Table(["excluded from the test", "sessions"], rows)] if rows else blocks


def _build_flip_blocks(flips: Sequence[Flip]) -> list[Block]:
    rows = [
        (flip.session_id, _format_case(flip.before), _format_case(flip.after), "yes" if flip.near_threshold else "no")
        for flip in sorted(flips, key=lambda flip: flip.change == "fixed")[:MAX_LISTED_ITEMS]
    ]
    blocks: list[Block] = [Table(["session", "before", "after", "near a threshold"], rows)] if rows else []
    if len(flips) > MAX_LISTED_ITEMS:
        blocks.append(f"{len(flips) - MAX_LISTED_ITEMS:,} more changed sessions: --json lists all.")
    return blocks


def _format_case(case: Case | None) -> str:
    return f"{formatting.format_key(get_pair_status(case))} {format_cell(case.score if case else None)}"


def build_ranking_blocks(ranking: Ranking) -> list[Block]:
    blocks: list[Block] = []
    for name, question in ranking.questions.items():
        blocks += [Heading(f"{name}: {format_ranking_title(question)}"), *build_ranking_details(question)]
    return blocks + [to_single_line(f"{name} is not ranked: {reason}.") for name, reason in ranking.unranked.items()]


def format_ranking_title(question: QuestionRanking) -> str:
    label_count = question.entries[0].coverage.total
    groups = f" in {format_count(question.groups, 'group')}" if question.groups < label_count else ""
    return f"{len(question.entries)} variants on {format_count(label_count, 'dev label')}{groups}, best first"


def build_ranking_details(question: QuestionRanking) -> list[Block]:
    entries = question.entries
    best, *others = entries
    columns = ["results", "Brier", "AUROC", "coverage", "false passes", "false failures"]
    differences = [
        (entry.results, _BRIER_DIFFERENCE_FORMAT.format(*entry.difference), "yes" if entry.is_worse else "unclear")
        for entry in others
        if entry.difference
    ]
    notes = [
        f"{entry.results} has no probability for {format_count(entry.unanswered, 'labelled case')}, scored as wrong."
        for entry in entries
        if entry.unanswered
    ]
    if not all(entry.is_worse for entry in others):
        notes.insert(0, f'With more labels, a variant marked "unclear" could rank above {best.results}.')
    if best.auroc is None:
        notes.append("The labels are all the same, so this ranking rewards a variant that always gives that answer.")
    if len({entry.model for entry in entries} - {None}) > 1:
        models = "; ".join(f"{entry.model} in {entry.results}" for entry in entries if entry.model)
        notes.append(f"The models differ too: {models}.")
    notes += [f"{run} does not ask this question." for run in question.not_asked_in]
    return [
        Table(columns, [_format_scores(entry) for entry in entries]),
        Table(["results", "Brier above the best (95% interval)", "worse"], differences),
        *map(to_single_line, notes),
        *formatting.build_label_notes(question.labels),
    ]


def _format_scores(entry: RankedVariant) -> list[str]:
    auroc = "" if entry.auroc is None else f"{entry.auroc:.3f}"
    rates = entry.coverage, entry.false_pass_rate, entry.false_fail_rate
    fractions = (f"{rate.count:,}/{rate.total:,}" if rate.total else "no cases" for rate in rates)
    return [entry.results, f"{entry.brier:.4f}", auroc, *fractions]
