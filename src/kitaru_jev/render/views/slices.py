"""The view of a question's slices (`report --by`)."""

from collections.abc import Sequence

from kitaru_jev.analysis.slices import NO_VALUE_NAME, NOT_RECORDED_NAME, Slice, Slicing
from kitaru_jev.render.views.blocks import Block, CaseCell, Table
from kitaru_jev.render.views.formatting import format_proportion, format_true_rate
from kitaru_jev.text import format_count, to_single_line, truncate_middle

_MAX_NAME_LENGTH = 20
_PERIOD_TITLES = {"day": "day (UTC)", "week": "ISO week (UTC)"}


def select_top_slices(slicing: Slicing, max_count: int) -> list[Slice]:
    """Select the worse slices first, then the latest or the largest. Dates and versions keep their order."""
    slices, is_ordered = slicing.slices, slicing.days or slicing.by == "version"

    def get_rank(index: int) -> tuple[float, ...]:
        slice_ = slices[index]
        return not slice_.is_worse, -index if is_ordered else -len(slice_.cases), slice_.p_value or 0

    indexes = sorted(range(len(slices)), key=get_rank)[:max_count]
    return [slices[index] for index in (sorted(indexes) if is_ordered else indexes)]


def get_slicing_title(slicing: Slicing) -> str:
    return _PERIOD_TITLES.get(slicing.by, slicing.by)


def build_slice_cell(slicing: Slicing, slice_: Slice, text: str | None = None) -> CaseCell:
    return CaseCell(text or truncate_middle(slice_.name, _MAX_NAME_LENGTH), f"{slicing.by} {slice_.name}", slice_.cases)


def build_slice_blocks(slicing: Slicing, visible_slices: Sequence[Slice]) -> list[Block]:
    """Return the table of counts, then the table of true failure rates and the notes, if there are any."""
    title = truncate_middle(get_slicing_title(slicing), _MAX_NAME_LENGTH)
    columns = ["passed", "failed", "undecided", "pass rate (95%)", "worse"]
    format_counts = _format_verdict_counts
    if not slicing.has_verdicts:
        columns, format_counts = ["cases", "answers"], _format_answer_counts
    rows = [(build_slice_cell(slicing, slice_), *format_counts(slice_)) for slice_ in visible_slices]
    true_rate_rows = [
        (build_slice_cell(slicing, slice_), format_true_rate(rate), rate.labelled)
        for slice_ in visible_slices
        if (rate := slice_.true_rate)
    ]
    blocks: list[Block] = [Table([title, *columns], rows)]
    if true_rate_rows:
        blocks.append(Table([title, "true failure rate (95%)", "random labels"], true_rate_rows))
    return blocks + _build_notes(slicing, visible_slices) if rows else []


def _build_notes(slicing: Slicing, visible_slices: Sequence[Slice]) -> list[Block]:
    slices, notes = slicing.slices, []
    worse_count = sum(slice_.is_worse for slice_ in slices)
    if tested_count := sum(slice_.p_value is not None for slice_ in slices):
        notes.append(f"Slices worse than the rest, corrected for multiple tests: {worse_count:,} of {tested_count:,}.")
    if hidden_count := len(slices) - len(visible_slices):
        hidden_worse_count = worse_count - sum(slice_.is_worse for slice_ in visible_slices)
        suffix = f", {hidden_worse_count:,} worse" if hidden_worse_count else ""
        notes.append(f"--json has {format_count(hidden_count, 'more slice')}{suffix}.")
    if slicing.overlaps:
        notes.append(f"Slices overlap: a session counts under every {slicing.by} it used.")
    if all(slice_.name in (NO_VALUE_NAME, NOT_RECORDED_NAME) for slice_ in slices):
        notes.append(f"No session has a known {slicing.by}.")
    return [to_single_line(" ".join(notes))] if notes else []


def _format_verdict_counts(slice_: Slice) -> tuple[int | str, ...]:
    rate, pass_rate = slice_.pass_rate, "not applicable"
    if rate.low is not None and rate.high is not None:
        pass_rate = format_proportion(rate.count / rate.total, rate.low, rate.high)
    return slice_.statuses["passed"], slice_.statuses["failed"], slice_.undecided, pass_rate, "yes" * slice_.is_worse


def _format_answer_counts(slice_: Slice) -> tuple[int | str, ...]:
    mean, answers = slice_.measurements.mean, slice_.measurements.answers
    if mean and mean.count:
        return len(slice_.cases), f"mean {mean.value:.3f} over {mean.count:,}"
    most_common = sorted(answers.counts.items(), key=lambda item: -item[1])[:3] if answers else []
    return len(slice_.cases), ", ".join(f"{count:,} {answer}" for answer, count in most_common if count)
