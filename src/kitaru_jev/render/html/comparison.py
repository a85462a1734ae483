"""The HTML page of a comparison: the broken pairs, then each question's changes."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import chain

from kitaru_jev.analysis.comparison import Comparison, get_pair_status, pair_cases
from kitaru_jev.analysis.ranking import Ranking
from kitaru_jev.analysis.results.model import Case, QuestionResults
from kitaru_jev.render.html.index import PageIndex, filter_visible, interleave_rows
from kitaru_jev.render.html.page import TranscriptSource, render_page
from kitaru_jev.render.views import comparison as views
from kitaru_jev.render.views.blocks import Block, CaseCell, Table
from kitaru_jev.render.views.formatting import format_instructions


def render_comparison_page(
    comparison: Comparison,
    before: Sequence[QuestionResults],
    after: Sequence[QuestionResults],
    pair_by: str | None,
    source: TranscriptSource,
    ranking: Ranking | None = None,
) -> str:
    index = PageIndex()
    first_run, second_run = ({results.name: results for results in run} for run in (before, after))
    broken, changed, pairs, count_rows = [], [], [], []
    details: dict[str, list[Block]] = {}
    for question in comparison.questions:
        name, old = question.name, first_run[question.name]
        transitions = _add_pairs(index, old, second_run.get(name) or old.with_cases([]), pair_by, comparison.hidden_ids)
        broken.append(index.find_rows(name, transitions.get(("passed", "failed"), ())))
        changed.append(index.find_rows(name, filter(None, (flip.after or flip.before for flip in question.flips))))
        pairs.append(index.find_rows(name, chain(*transitions.values())))
        cells = views.build_transition_cells(question, transitions)
        count_rows.append([name, *(index.link_cell(name, cell) for cell in cells)])
        blocks = [f"{views.format_pair_count(question)}.", *views.build_significance_blocks(question, transitions)]
        if noisy := [flip.after for flip in question.flips if flip.near_threshold and flip.after]:
            cell = CaseCell(len(noisy), "changed near a threshold", noisy)
            blocks.append(Table(["changed", "sessions"], [("near a threshold", cell)]))
        details[name] = index.link_blocks(name, blocks)
    for name, ranked in ranking.questions.items() if ranking else ():
        title = f"{views.format_ranking_title(ranked)}:"
        details[name] = [title, *views.build_ranking_details(ranked), *details.get(name, [])]
    for name, reason in ranking.unranked.items() if ranking else ():
        details[name] = [f"Not ranked: {reason}.", *details.get(name, [])]
    all_rows = list({id(row): row for lists in (broken, changed, pairs) for row in interleave_rows(lists)}.values())
    numbers = (
        number
        for row in filter_visible(all_rows)
        for number in (row.number, index.partners.get(row.number, row.number))
    )
    instructions = {name: format_instructions(results) for name, results in first_run.items()}
    return render_page(
        "comparison",
        index,
        source,
        transcript_order=(index.rows[number] for number in numbers),
        searchable_rows=all_rows,
        failures=broken,
        gates=comparison.gates,
        population=views.build_runs_blocks(comparison),
        counts=Table(["question", *views.TRANSITION_COLUMNS], count_rows),
        sections=[(name, instructions.get(name), blocks) for name, blocks in details.items()],
    )


def _add_pairs(
    index: PageIndex, before: QuestionResults, after: QuestionResults, pair_by: str | None, hidden_ids: Collection[str]
) -> views.Transitions:
    """Add both runs to `index`. In the result, a pair is represented by its later case, or by its only case."""
    new_numbers = {
        row.case.session_id: row.number for row in index.add_results(after, run="after", hidden_ids=hidden_ids)
    }
    old_numbers = {
        row.case.session_id: row.number for row in index.add_results(before, run="before", hidden_ids=hidden_ids)
    }
    transitions = defaultdict[tuple[str, str], list[Case]](list)
    for old, new in pair_cases(before, after, pair_by):
        if old and new and old.session_id not in hidden_ids and new.session_id not in hidden_ids:
            old_number, new_number = old_numbers[old.session_id], new_numbers[new.session_id]
            index.partners |= {old_number: new_number, new_number: old_number}
        if case := new or old:
            transitions[get_pair_status(old), get_pair_status(new)].append(case)
    return transitions
