"""Load stored rows from results files or a server, and list them as records."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

lazy import pandas  # type: ignore[import-untyped]

from kitaru_jev.analysis.results.grouping import RowFilter
from kitaru_jev.analysis.results.loading import ExperimentRows, ResultsFile, ServerRows, load_results_files
from kitaru_jev.analysis.results.model import Case, QuestionResults
from kitaru_jev.api.arguments import annotate_errors, public_function
from kitaru_jev.api.selection import ParamsInput, PathLike, SelectionOptions, ServerSelection, parse_params, to_list
from kitaru_jev.errors import InputError
from kitaru_jev.render.views.blocks import Block
from kitaru_jev.storage.files.results import Status
lazy from kitaru_jev.render.html.page import render_html_fragment
lazy from kitaru_jev.render.terminal.output import format_blocks
lazy from kitaru_jev.render.views.run import build_results_blocks
lazy from kitaru_jev.storage.server.client import KitaruServer

type ResultsInput = Results | PathLike | Iterable[Results | PathLike] | ServerSelection
_FILTER_KEYS = "params", "question", "model", "evaluator"


class RowOptions(SelectionOptions, total=False):
    """The options that choose rows, as on `report`, `calibrate` and `compare`."""

    params: ParamsInput | None
    question: str | Sequence[str] | None
    model: str | None
    evaluator: str | None


class Record(TypedDict):
    """One question's result for one session."""

    session_id: str
    session_name: str | None
    question: str
    outcome: Status
    probability: float | None
    value: str | float | None
    location: str | None
    model: str | None


class Displayable:
    """Shows the output of the matching command in a terminal, a log or a notebook."""

    def build_blocks(self) -> list[Block]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return format_blocks(self.build_blocks()).rstrip()

    def _repr_html_(self) -> str:
        return render_html_fragment(self.build_blocks())


@dataclass(frozen=True, repr=False, eq=False)
class Results(Displayable):
    """The rows of a run, as `evaluate_sessions` and `load_results` return them.

    `summary` is what `run --json` prints, or None for loaded results.
    """

    _files: Sequence[ResultsFile]
    _selection: ServerSelection = field(default_factory=ServerSelection)
    _filters: Mapping[str, Any] = field(default_factory=dict)
    _server_rows: ServerRows | ExperimentRows | None = None
    summary: dict[str, Any] | None = None

    def to_records(self) -> list[Record]:
        """Return one dict per session and question. Sessions keep their order."""
        records: dict[str, list[Record]] = {}
        for results in self._row_results:
            for case in results.cases:
                earlier = records.setdefault(case.session_id, [])
                name = earlier[0]["session_name"] if earlier else results.get_session_name(case)
                earlier.append(_build_record(results, case, name))
        return [record for session_records in records.values() for record in session_records]

    def to_pandas(self) -> pandas.DataFrame:
        """Return `to_records()` as a DataFrame. Needs pandas, which this package does not install."""
        frame = pandas.DataFrame(self.to_records(), columns=list(Record.__annotations__))
        return frame.astype({"probability": float})

    @property
    def errors(self) -> dict[str, str]:
        """The cause for each session that could not be judged, by `session_id`."""
        cases = (case for results in self._row_results for case in results.cases if case.status == "errors")
        return {case.session_id: case.error or "The session has no matching row." for case in cases}

    def build_blocks(self) -> list[Block]:
        try:
            return build_results_blocks(self._row_results, self.errors)
        except InputError as error:
            return [str(error)]

    @cached_property
    def _row_results(self) -> list[QuestionResults]:
        with annotate_errors(RowOptions.__optional_keys__):
            return [results for results in RowSource.from_input(self, {}).group() if results.unit.has_own_row]


@public_function(RowOptions)
def load_results(results: ResultsInput | None = None, **options: Unpack[RowOptions]) -> Results:
    """Load rows into memory from results files, or from a selection on the server.

    `params`, `question`, `model` and `evaluator` choose rows as on `report`, here and wherever the results are passed.
    """
    source = RowSource.from_input(results, options)
    files = [replace(file, rows=list(file)) for file in source.files]
    filters = dict(source.filters)
    if "params" in filters:
        filters["params"] = parse_params(filters["params"]).dump_file_params()
    return Results(files, source.selection, filters, None if files else source.server_rows)


@dataclass
class RowSource:
    """The rows that a `results` argument and its options stand for. Files are streamed, and a server is read once."""

    files: Sequence[ResultsFile]
    selection: ServerSelection
    filters: Mapping[str, Any]
    loaded_server_rows: ServerRows | ExperimentRows | None = None

    @classmethod
    def from_input(cls, results: ResultsInput | None, options: Mapping[str, Any]) -> Self:
        items = [] if isinstance(results, ServerSelection) else to_list(results)
        filters = {key: options[key] for key in _FILTER_KEYS if options.get(key) is not None}
        conditions = {key: value for key, value in options.items() if key not in _FILTER_KEYS}
        if len(items) == 1 and isinstance(loaded := items[0], Results):
            selection = ServerSelection.from_options(loaded._selection, conditions)
            if loaded._server_rows and selection != loaded._selection:
                raise InputError("These results were loaded from a server. Pass the selection to load_results instead.")
            source = cls(loaded._files, selection, {**loaded._filters, **filters}, loaded._server_rows)
        else:
            files = [file for item in items for file in _list_files(item)]
            source = cls(files, ServerSelection.from_options(results, conditions), filters)
        source.selection.check_source(bool(source.files), "a results file")
        return source

    @property
    def input_paths(self) -> list[object]:
        return [self.filters.get("params"), *(file.path for file in self.files)]

    @property
    def has_server(self) -> bool:
        """Whether the sessions can be read from a server. Rows from files lead to one only if `server` names it."""
        return not self.files or bool(self.selection.server)

    @property
    def has_named_file(self) -> bool:
        return len(self.files) == 1 and self.files[0].path.exists()

    @property
    def has_all_questions(self) -> bool:
        """Whether a question without any row would be noticed. A server stores nothing for a failed task."""
        return bool(self.files) or "params" in self.filters or self.selection.experiment_run is not None

    def is_same(self, other: RowSource) -> bool:
        """Tell whether both sources stand for the same rows, so that a comparison cannot find a difference."""
        if (self.selection, self.filters, len(self.files)) != (other.selection, other.filters, len(other.files)):
            return False
        return all(first.is_same(second) for first, second in zip(self.files, other.files, strict=True))

    @property
    def server_rows(self) -> ServerRows | ExperimentRows:
        if self.loaded_server_rows is None:
            run_id = self.selection.parse().experiment_run
            if run_id is not None and replace(self.selection, experiment_run=None).has_conditions:
                raise InputError("--experiment-run selects the whole run. Give it without another selection.")
            with KitaruServer(self.selection.server) as server:
                if run_id is None:
                    sessions = server.run(self.selection.list_sessions(server))
                    self.loaded_server_rows = server.run(ServerRows.fetch(server, sessions))
                else:
                    self.loaded_server_rows = server.run(ExperimentRows.fetch(server, run_id))
        return self.loaded_server_rows

    def fetch_dashboard_url(self) -> str | None:
        if not self.has_server:
            return None
        with KitaruServer(self.selection.server) as server:
            return server.run(server.get_dashboard_url())

    def build_filter(self, **settings: Any) -> RowFilter:
        params, question, model, evaluator = map(self.filters.get, _FILTER_KEYS)
        rubric = None if params is None else parse_params(params)
        return RowFilter(rubric, model, evaluator, to_list(question), **settings)

    def group(self, is_gate: bool = False, **settings: Any) -> list[QuestionResults]:
        """Return each question's results. `settings` are further fields of `RowFilter`."""
        row_filter = self.build_filter(**settings)
        if self.files:
            selection = self.selection.parse(is_for_file=True) if self.selection.has_file_conditions else None
            return load_results_files(self.files, row_filter, selection)
        if is_gate and not self.has_all_questions:
            raise InputError(
                "A gate on a server needs --params FILE. Without it, a question whose every task failed "
                "has no rows, and nothing would show that it is missing."
            )
        return self.server_rows.group(row_filter)


def _list_files(item: object) -> Sequence[ResultsFile]:
    if isinstance(item, str | os.PathLike):
        return [ResultsFile(Path(item))]
    if not isinstance(item, Results):
        raise InputError(f"results must be paths, Results or a ServerSelection, not {type(item).__name__}.")
    if item._server_rows or item._selection.has_conditions or any(item._filters.values()):
        raise InputError("Results that were loaded with a selection or a filter cannot be combined.")
    return item._files


def _build_record(results: QuestionResults, case: Case, session_name: str | None) -> Record:
    # The score of a score question is a level, and that of a findings metric is a rate.
    is_probability = results.question.type != "score" if results.question else results.rubric is None
    return Record(
        session_id=case.session_id,
        session_name=session_name,
        question=results.name,
        outcome=case.status,
        probability=case.score if is_probability else None,
        value=case.value if is_probability and case.score is not None else case.score,
        location=case.locations[0].quote if case.locations else None,
        model=None if case.status in ("errors", "unavailable") else results.model,
    )
