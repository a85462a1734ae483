"""The index of a page: its cases, and the named sets of cases that its links open."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, zip_longest
from typing import Any, NamedTuple
from urllib.parse import urlencode

from kitaru_jev.analysis.label_matching import QuestionLabels
from kitaru_jev.analysis.results.model import Case, QuestionResults
from kitaru_jev.labels.parsing import UNLABELLED
from kitaru_jev.render.views.blocks import Block, CaseCell, Table, format_cell
from kitaru_jev.render.views.formatting import format_instructions, format_key
from kitaru_jev.text import format_decimal, to_single_line

# The run ("before" or "after" in a comparison, otherwise "") and the session id.
type SessionKey = tuple[str, str]
# The number of every test-split case. Showing one would compromise the test split.
_HIDDEN_NUMBER = -1
_SCORE_NAMES = {"noul": "p(yes)", "choice": "confidence"}


class Link(NamedTuple):
    """A link to a set of cases. `href` is None if the set is empty."""

    text: str
    href: str | None


class CaseRow(NamedTuple):
    """A case as the page lists it. `number` is its index in `PageIndex.rows`."""

    number: int
    run: str
    results: QuestionResults
    case: Case
    name: str
    label: str

    @property
    def session_key(self) -> SessionKey:
        return self.run, self.case.session_id

    @property
    def explanation(self) -> str:
        """The error, or the explanation without its locations, which the page displays separately."""
        case = self.case
        if case.status == "errors":
            return "No matching row." if case.error is None else to_single_line(case.error)
        details = replace(case.details, locations=()) if case.details.locations else case.details
        return details.to_explanation(with_findings=False)

    @property
    def answer(self) -> str:
        case = self.case
        score = "" if case.score is None else f"{get_score_name(self.results)} {format_decimal(round(case.score, 4))}"
        return to_single_line(", ".join(filter(None, (case.finding and f"finding {case.finding}", case.value, score))))

    @property
    def query(self) -> str:
        """The URL fragment parameters that open this case."""
        values = {"session": self.case.session_id, "question": self.results.name, "finding": self.case.finding}
        return urlencode({key: to_single_line(value) for key, value in values.items() if value})


class PageIndex:
    """Call `add_results` for each question, then create links to its cases."""

    def __init__(self) -> None:
        self.rows: list[CaseRow] = []
        self.session_names: dict[SessionKey, str] = {}
        self.partners: dict[int, int] = {}  # the row number of a paired case's counterpart in the other run
        self._sets: dict[str, list[int]] = {}
        # By question, then by `id(case)`: the two runs of a comparison may contain equal cases.
        self._rows_by_identity: dict[str, dict[int, CaseRow]] = {}

    def add_results(
        self,
        results: QuestionResults,
        labels: QuestionLabels | None = None,
        run: str = "",
        hidden_ids: Container[str] = (),
    ) -> list[CaseRow]:
        """Add a row per case, worst first. Sessions in `hidden_ids` are counted, but none of their data is stored."""
        cases = results.sort_worst_first(results.cases)
        names = {
            case.session_id: to_single_line(results.get_session_name(case) or case.session_id)
            for case in cases
            if case.session_id not in hidden_ids and (run, case.session_id) not in self.session_names
        }
        name_counts = Counter(names.values())
        for session_id, name in names.items():
            # Many recorders name every session after the agent. Kitaru's ids start with a timestamp, so use the end.
            suffix = f" …{to_single_line(session_id[-6:])}" if name_counts[name] > 1 else ""
            self.session_names[run, session_id] = name + suffix
        rows = []
        for case in cases:
            if case.session_id in hidden_ids:
                rows.append(CaseRow(_HIDDEN_NUMBER, run, results, case, "", ""))
            else:
                name = self.session_names[run, case.session_id]
                rows.append(CaseRow(len(self.rows), run, results, case, name, _format_label(case, labels)))
                self.rows.append(rows[-1])
        existing_rows = self._rows_by_identity.get(results.name, {})
        self._rows_by_identity[results.name] = {id(row.case): row for row in rows} | existing_rows
        return rows

    def find_rows(self, question: str, cases: Iterable[Case]) -> list[CaseRow]:
        """Return the rows of `cases`, worst first."""
        rows = self._rows_by_identity[question]
        return sorted((rows[id(case)] for case in cases), key=lambda row: row.number)

    def link_rows(self, title: str, rows: Sequence[CaseRow], text: object) -> Link:
        """Link to `rows` in their order. `title` identifies the set in the URL, so it is made unique."""
        title, numbers = to_single_line(title), [row.number for row in filter_visible(rows)]
        numbers += [_HIDDEN_NUMBER] * (len(rows) - len(numbers))
        while self._sets.setdefault(title, numbers) != numbers:  # a choice's label may equal an outcome's name
            title += "'"
        return Link(format_cell(text), f"#{urlencode({'set': title})}" if rows else None)

    def link_cell(self, question: str, cell: CaseCell) -> Link:
        return self.link_rows(f"{question}: {cell.title}", self.find_rows(question, cell.cases), cell.value)

    def link_blocks(self, question: str, blocks: Iterable[Block]) -> list[Block]:
        """Return `blocks` with each `CaseCell` replaced by a `Link`."""

        def link_row(row: Sequence[object]) -> list[object]:
            return [self.link_cell(question, cell) if isinstance(cell, CaseCell) else cell for cell in row]

        return [
            Table(block.columns, list(map(link_row, block.rows))) if isinstance(block, Table) else block
            for block in blocks
        ]

    def get_session_numbers(self) -> dict[SessionKey, int]:
        return {key: number for number, key in enumerate(self.session_names)}

    def to_script_data(self) -> dict[str, Any]:
        """Return the data of page.js. Cases are arrays, not objects, since there may be hundreds of thousands."""
        session_numbers = self.get_session_numbers()
        questions = {(row.run, row.results.name): row.results for row in self.rows}
        question_numbers = {key: number for number, key in enumerate(questions)}
        return {
            "questions": [[to_single_line(item.name), format_instructions(item)] for item in questions.values()],
            "sessions": [[run, to_single_line(id_), name] for (run, id_), name in self.session_names.items()],
            "cases": [
                [
                    session_numbers[row.session_key],
                    question_numbers[row.run, row.results.name],
                    format_key(row.case.status),
                    row.answer,
                    row.label,
                    row.explanation,
                    [[to_single_line(item.quote), format_decimal(item.probability)] for item in row.case.locations],
                    self.partners.get(row.number),
                    *filter(None, [to_single_line(row.case.finding)]),
                ]
                for row in self.rows
            ],
            "sets": list(self._sets.items()),
        }


def filter_visible(rows: Iterable[CaseRow]) -> list[CaseRow]:
    return [row for row in rows if row.number != _HIDDEN_NUMBER]


def interleave_rows(row_lists: Iterable[Sequence[CaseRow]]) -> Iterator[CaseRow]:
    """Merge `row_lists` round-robin, because the scores of different questions are not comparable."""
    return filter(None, chain.from_iterable(zip_longest(*row_lists)))


def get_score_name(results: QuestionResults) -> str:
    return _SCORE_NAMES.get(results.question.type, "score") if results.question else "score"


def _format_label(case: Case, labels: QuestionLabels | None) -> str:
    label = labels.selected.get(case.key) or labels.get_label(case) if labels else UNLABELLED
    if label.answer and (case.value is not None or label.kind == "answer"):
        return to_single_line(label.answer)
    return "" if label == UNLABELLED else label.kind
