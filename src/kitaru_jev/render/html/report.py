"""The HTML page of a report, with its tables and charts. Positions and lengths are fractions of a chart's size."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from kitaru_jev.analysis.calibration import compute_trade_off
from kitaru_jev.analysis.question_report import QuestionReport
from kitaru_jev.analysis.report import Report
from kitaru_jev.analysis.results.model import UNDECIDED, Case
from kitaru_jev.analysis.scales import get_scale
from kitaru_jev.analysis.slices import Slice, Slicing
from kitaru_jev.analysis.statistics.inference import ReliabilityBin, compute_clustered_rate, compute_reliability_bins
from kitaru_jev.labels.splits import make_case_key
from kitaru_jev.render.html.index import CaseRow, Link, PageIndex, filter_visible, get_score_name, interleave_rows
from kitaru_jev.render.html.page import TranscriptSource, render_page
from kitaru_jev.render.views import formatting
from kitaru_jev.render.views import report as views
from kitaru_jev.render.views.blocks import Block, CaseCell, Table
from kitaru_jev.render.views.calibrated_limits import build_limit_notes
from kitaru_jev.render.views.formatting import format_key, format_rate, group_by
from kitaru_jev.render.views.slices import build_slice_blocks, build_slice_cell, get_slicing_title, select_top_slices
from kitaru_jev.storage.files.results import STATUSES
from kitaru_jev.text import format_count
from kitaru_jev.verdicts.rubric import CaseUnit

_HISTOGRAM_BINS, _RELIABILITY_BINS = 25, 10
_MAX_SLICE_ROWS, _MAX_TICKS = 40, 6
# Keyed by CSS class, from the bottom of a stack to its top.
_LABEL_LEGEND = {"fail": "labelled fail", "pass": "labelled pass", "other": "other or unlabelled"}
_VERDICT_LEGEND = {"fail": "failed", "pass": "passed", "other": "no verdict"}
_CSS_CLASSES = {"fail": "fail", "failed": "fail", "pass": "pass", "passed": "pass"}
_MAX_NOSCRIPT_ROWS = 200


class StackedBar(NamedTuple):
    """`base` is the number of cases stacked below the bar's `size` cases."""

    css_class: str
    base: int
    size: int
    link: Link


class Histogram(NamedTuple):
    """Each of `columns` is an x position, its bars, and a link to all of their cases."""

    title: str
    columns: list[tuple[float, list[StackedBar], Link]]
    legend: dict[str, str]
    max_count: int
    hold_band: tuple[float, float] | None
    score_name: str
    max_score: int
    unit: CaseUnit
    column_width: float = 1 / _HISTOGRAM_BINS


class SliceBar(NamedTuple):
    """`low` and `high` bound the proportion that did not pass."""

    name: str
    link: Link
    is_worse: bool
    failed: float
    undecided: float
    low: float
    high: float


class SliceChart(NamedTuple):
    """Date slices are `columns` on a time axis. Any other slices are `rows`."""

    title: str
    max_proportion: float
    blocks: list[Block]
    rows: list[SliceBar]
    columns: list[tuple[float, SliceBar]]
    column_width: float
    ticks: list[tuple[float, str]]


def render_report_page(report: Report, source: TranscriptSource) -> str:
    index = PageIndex()
    statuses = [status for status in STATUSES if any(question.statuses[status] for question in report.questions)]
    failures, disagreements, undecided, remaining, count_rows, sections = [], [], [], [], [], []
    for question in report.questions:
        name = question.results.name
        rows = index.add_results(question.results, question.labels, hidden_ids=question.hidden_session_ids)
        by_status = group_by(rows, lambda row: row.case.status)
        failures.append(by_status["failed"])
        disagreements.append(index.find_rows(name, question.list_disagreements()))
        undecided.append([row for row in rows if row.case.status in UNDECIDED])
        remaining.append([row for row in rows if row.case.status != "failed" and row.case.status not in UNDECIDED])
        groups = {"attempted": rows} | {format_key(status): by_status[status] for status in statuses}
        count_rows.append([name, *(index.link_rows(f"{name}: {key}", item, len(item)) for key, item in groups.items())])
        row_lists = {"disagreements": disagreements[-1], "undecided": undecided[-1]}
        notes = build_limit_notes(report.calibrated_limits.get(name))
        sections.append(_build_section(index, question, report.slicings.get(name), row_lists, notes))
    all_rows = [*interleave_rows(failures), *interleave_rows(undecided), *interleave_rows(remaining)]
    return render_page(
        "report",
        index,
        source,
        transcript_order=chain(interleave_rows(failures + disagreements), all_rows),
        searchable_rows=all_rows,
        failures=failures,
        gates=report.gates,
        population=formatting.build_population_blocks(report.population),
        true_rates=views.list_true_rates(report),
        caveats=views.build_caveats(report.questions),
        counts=Table(["question", "attempted", *map(format_key, statuses)], count_rows),
        sections=sections,
    )


def _build_answer_bars(index: PageIndex, report: QuestionReport) -> list[tuple[str, float, Link]]:
    cells, name = views.build_answer_cells(report), report.results.name
    max_count = max([1, *(len(cell.cases) for cell in cells.values())])
    return [(answer, len(cell.cases) / max_count, index.link_cell(name, cell)) for answer, cell in cells.items()]


def _build_histogram(index: PageIndex, report: QuestionReport) -> Histogram | None:
    """Stack the scores by label or, without labels, by verdict. Return None if no case has a score."""
    results, labels = report.results, report.labels
    scale, score_name = get_scale(results.question), get_score_name(results)
    max_score, legend = scale.get_max_score(), _LABEL_LEGEND if labels.by_case else _VERDICT_LEGEND

    def get_css_class(case: Case) -> str:
        return _CSS_CLASSES.get(labels.get_label(case).kind if labels.by_case else case.status, "other")

    columns, bins = [], _bin_cases(results.cases, _HISTOGRAM_BINS, max_score)
    for x, interval, cases in bins:
        title, stacks, bars, base = f"{score_name} {interval}", group_by(cases, get_css_class), [], 0
        for css_class, description in legend.items():
            if stack := stacks[css_class]:
                cell = CaseCell(f"{title}: {len(stack):,} {description}", f"{title}, {description}", stack)
                bars.append(StackedBar(css_class, base, len(stack), index.link_cell(results.name, cell)))
                base += len(stack)
        cell = CaseCell(f"{title}: {format_count(base, results.unit.noun)}", title, cases)
        columns.append((x, bars, index.link_cell(results.name, cell)))
    if not columns:
        return None
    title, max_count = "Answers by label" if labels.by_case else "Answers", max(len(cases) for *_, cases in bins)
    legend = legend if results.has_verdicts else {}
    return Histogram(title, columns, legend, max_count, scale.get_hold_band(), score_name, max_score, results.unit)


def _build_reliability_points(index: PageIndex, report: QuestionReport) -> list[tuple[ReliabilityBin, Link]]:
    get_label, points = report.labels.get_label, []
    labelled_cases = (case for case in report.results.cases if get_label(case).answer is not None)
    for _, interval, cases in _bin_cases(labelled_cases, _RELIABILITY_BINS, 1) if report.measurements.forecasts else ():
        [point] = compute_reliability_bins([(case.score or 0, get_label(case).answer == "yes") for case in cases], 1)
        group_sizes = Counter(report.labels.splits.get_group(case.session_id) for case in cases)
        rate = compute_clustered_rate(point.observed_rate.count, group_sizes.values())
        title = f"p(yes) {interval}"
        cell = CaseCell(f"{title}, labelled yes: {format_rate(rate)}", f"{title}, with a label", cases)
        points.append((point._replace(observed_rate=rate), index.link_cell(report.results.name, cell)))
    return points


def _build_slice_chart(index: PageIndex, question: str, slicing: Slicing) -> SliceChart:
    visible_slices, title = select_top_slices(slicing, _MAX_SLICE_ROWS), f"By {get_slicing_title(slicing)}"
    blocks = index.link_blocks(question, build_slice_blocks(slicing, visible_slices))
    by_day = {slice_.start.toordinal(): slice_ for slice_ in slicing.slices if slice_.start and slice_.pass_rate.total}
    plotted = list(by_day.values()) or [slice_ for slice_ in visible_slices if slice_.pass_rate.total]
    max_proportion = math.ceil(max((1 - (slice_.pass_rate.low or 0) for slice_ in plotted), default=1) * 10) / 10

    def build_bar(slice_: Slice) -> SliceBar:
        rate, failed, undecided = slice_.pass_rate, slice_.statuses["failed"], slice_.undecided
        text = f"{slice_.name}: {failed:,} failed, {undecided:,} undecided, passed {format_rate(rate)}"
        link = index.link_cell(question, build_slice_cell(slicing, slice_, text))
        proportions = failed / rate.total, undecided / rate.total, 1 - (rate.high or 0), 1 - (rate.low or 0)
        return SliceBar(slice_.name, link, slice_.is_worse, *(value / max_proportion for value in proportions))

    if not by_day or not slicing.days:
        return SliceChart(title, max_proportion, blocks, list(map(build_bar, plotted)), [], 0, [])
    first_day, day_count = min(by_day), max(by_day) - min(by_day) + slicing.days
    columns = [((day - first_day) / day_count, build_bar(slice_)) for day, slice_ in by_day.items()]
    ticks: list[tuple[float, str]] = []
    for x, bar in columns:
        if not ticks or x - ticks[-1][0] >= 1 / _MAX_TICKS:
            ticks.append((x, bar.name))
    return SliceChart(title, max_proportion, blocks, [], columns, slicing.days / day_count, ticks)


def _bin_cases(cases: Iterable[Case], bin_count: int, max_score: int) -> list[tuple[float, str, list[Case]]]:
    """Group `cases` by score into bins of equal width. Return each bin's x position, interval text and cases."""
    scored_cases = (case for case in cases if case.score is not None)
    groups = group_by(
        scored_cases, lambda case: min(int((case.score or 0) / max_score * bin_count + 1e-9), bin_count - 1)
    )
    bins = []
    for index in sorted(groups):
        low, high = index * max_score / bin_count, (index + 1) * max_score / bin_count
        bins.append((index / bin_count, f"{low:g} to {'under ' * (index < bin_count - 1)}{high:g}", groups[index]))
    return bins


def _build_section(
    index: PageIndex,
    report: QuestionReport,
    slicing: Slicing | None,
    row_lists: dict[str, list[CaseRow]],
    notes: list[str],
) -> dict[str, object]:
    """Return the variables of one question's section in report.html."""
    name = report.results.name
    details: list[Block] = [*notes, *views.build_confusion_tables(report), *views.build_measurement_notes(report)]
    return {
        "name": name,
        "subtitle": views.format_subtitle(report),
        "instructions": formatting.format_instructions(report.results),
        "tables": index.link_blocks(name, views.build_rate_tables(report) + views.build_label_tables(report)),
        "answer_bars": _build_answer_bars(index, report),
        "histogram": _build_histogram(index, report),
        "reliability": _build_reliability_points(index, report),
        "trade_off": compute_trade_off(report),
        "slices": _build_slice_chart(index, name, slicing) if slicing else None,
        "details": index.link_blocks(name, details + formatting.build_label_notes(report.labels)),
        "lists": [
            (index.link_rows(f"{name}: {title}", rows, f"{title.capitalize()} ({len(rows):,})"), _tabulate_rows(rows))
            for title, rows in row_lists.items()
            if rows
        ],
    }


def _tabulate_rows(rows: Sequence[CaseRow]) -> Table:
    """Return the table that replaces a list of cases when JavaScript is disabled."""
    cells = [
        (make_case_key(name, case.finding), label, format_key(case.status), case.note or "No matching row.")
        for *_, case, name, label in filter_visible(rows)[:_MAX_NOSCRIPT_ROWS]
    ]
    if len(rows) > len(cells):
        cells.append((f"and {len(rows) - len(cells):,} more", "", "", ""))
    return Table(["session", "label", "outcome", "explanation"], cells)
