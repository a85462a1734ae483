"""Report on results, calibrate thresholds and compare runs. Nothing here sends a request to jev."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self, TypedDict, Unpack

lazy from kitaru.task.evaluator import SessionView

from kitaru_jev.analysis.calibration import Calibration, ErrorLimits, calibrate_questions
from kitaru_jev.analysis.comparison import Comparison, compare_runs
from kitaru_jev.analysis.gates import Gate, GateLimits
from kitaru_jev.analysis.held_out import TEST_SPLIT_WARNING, find_test_sessions, require_test_split
from kitaru_jev.analysis.label_matching import LabelSource
from kitaru_jev.analysis.ranking import Ranking, rank_wordings
from kitaru_jev.analysis.report import Report, analyze_results, select_reportable_results
from kitaru_jev.analysis.results.loading import ExperimentRows, load_node_metadata
from kitaru_jev.analysis.results.model import QuestionResults
from kitaru_jev.api.arguments import public_function
from kitaru_jev.api.commands import format_show_command, list_label_arguments
from kitaru_jev.api.labels import create_results_id_resolver, fetch_digests, require_confirmed_wordings
from kitaru_jev.api.messages import warn
from kitaru_jev.api.results import Displayable, ResultsInput, RowOptions, RowSource
from kitaru_jev.api.selection import ParamsInput, PathLike, check_output_path, list_paths
from kitaru_jev.api.sessions import Importer, SessionsInput, SessionSource
from kitaru_jev.errors import InputError
from kitaru_jev.labels.csv_file import FINDINGS_MARKER_QUESTION, LabelsFile
from kitaru_jev.labels.splits import Splits
from kitaru_jev.render import json_output
from kitaru_jev.render.views.blocks import Block
from kitaru_jev.render.views.formatting import format_gate_failure, format_gate_reason
from kitaru_jev.text import parse_uuid
lazy from kitaru_jev.render.html.comparison import render_comparison_page
lazy from kitaru_jev.render.html.page import TranscriptSource
lazy from kitaru_jev.render.html.report import render_report_page
lazy from kitaru_jev.render.markdown import to_markdown
lazy from kitaru_jev.render.views.calibration import build_calibration_blocks
lazy from kitaru_jev.render.views.comparison import build_comparison_blocks, build_ranking_blocks
lazy from kitaru_jev.render.views.formatting import build_population_blocks
lazy from kitaru_jev.render.views.report import build_report_blocks
lazy from kitaru_jev.storage.files.atomic import replace_atomically
lazy from kitaru_jev.storage.files.params import load_rubric, save_params
lazy from kitaru_jev.storage.server.client import KitaruServer
lazy from kitaru_jev.storage.server.investigations import read_review_answers

_DEFAULT_TRANSCRIPT_COUNT = 200
type LabelPaths = PathLike | Iterable[PathLike] | None


class PageOptions(TypedDict, total=False):
    """The options that write an HTML page. `sessions` supplies its transcripts."""

    html: PathLike | None
    transcripts: int
    sessions: SessionsInput | None
    importer: Importer | None
    importer_params: Mapping[str, Any] | PathLike | None


@dataclass(frozen=True)
class _PageWriter:
    path: Path
    rows: RowSource
    sessions: SessionSource
    max_transcript_count: int

    @classmethod
    def from_options(cls, options: Mapping[str, Any], rows: RowSource, *input_paths: object) -> Self | None:
        """Return None without the option `html`. The page may not replace the inputs of `rows`, or `input_paths`."""
        importer = options.get("importer"), options.get("importer_params")
        sessions = SessionSource.from_input(options.get("sessions"), rows.selection, *importer)
        if not (path := options.get("html")):
            if sessions.is_local:
                raise InputError("--sessions puts transcripts in a page. Add --html FILE, or use `kitaru-jev show`.")
            return None
        if (count := options.get("transcripts", _DEFAULT_TRANSCRIPT_COUNT)) < 0:
            raise InputError(f"--transcripts must be at least 0, not {count}.")
        check_output_path(path, *input_paths, *rows.input_paths, *sessions.paths)
        return cls(Path(path), rows, sessions, count)

    def create_transcript_source(self) -> TranscriptSource:
        def find_sessions(run: str, session_ids: Sequence[str]) -> Iterator[SessionView]:
            # Two runs may use the same session ids. The later run's session is then in the later file.
            return self.sessions.find_sessions(session_ids, prefers_last_file=run == "after")

        can_read = self.sessions.is_local or self.rows.has_server
        dashboard_url = self.rows.fetch_dashboard_url()
        return TranscriptSource(find_sessions if can_read else None, self.max_transcript_count, dashboard_url)

    def write(self, html: str) -> None:
        with replace_atomically(self.path) as file:
            file.write(html)


class NoRowsError(InputError):
    """The selection has no rows to calibrate on."""


class AnalysisOptions(RowOptions, PageOptions, total=False):
    """The options that choose rows, and those that write an HTML page."""


class GateResult(NamedTuple):
    """Whether one gate passed. `question` is None for a gate on the results as a whole."""

    question: str | None
    gate: str
    passed: bool
    detail: str


@dataclass(frozen=True, repr=False)
class AnalysisResult(Displayable):
    """The outcome of an analysis command."""

    _gates: Sequence[Gate]

    @property
    def passed(self) -> bool:
        """Whether the command would exit with status 0. It is also the object's truth value."""
        return all(gate.passed for gate in self._gates)

    @property
    def gates(self) -> list[GateResult]:
        """Every gate that was checked."""
        return [GateResult(gate.question, gate.name, gate.passed, format_gate_reason(gate)) for gate in self._gates]

    @property
    def failures(self) -> list[str]:
        """One sentence for each gate that failed."""
        return self.format_gate_failures()

    def format_gate_failures(self) -> list[str]:
        return [format_gate_failure(gate) for gate in self._gates if not gate.passed]

    def to_dict(self) -> dict[str, Any]:
        raise NotImplementedError

    def to_markdown(self) -> str:
        """Return the command's output as Markdown."""
        return to_markdown(self.build_blocks())

    def __bool__(self) -> bool:
        return self.passed


@dataclass(frozen=True, repr=False)
class ReportResult(AnalysisResult):
    """What `build_report` returns."""

    _report: Report
    _show_command: str | None

    def to_dict(self) -> dict[str, Any]:
        """Return what `report --json` prints."""
        return dict(json_output.serialize_report(self._report))

    def build_blocks(self) -> list[Block]:
        return build_report_blocks(self._report, self._show_command)


@dataclass(frozen=True, repr=False)
class CalibrationResult(AnalysisResult):
    """What `calibrate_thresholds` returns."""

    _calibration: Calibration
    _output_path: Path | None
    _has_all_questions: bool
    # Returns the results without the `question` filter, which only the written params need.
    _load_all_questions: Callable[[], Sequence[QuestionResults]]

    @property
    def passed(self) -> bool:
        """Whether every labelled question got its thresholds, and every gate passed."""
        return self._calibration.is_complete and super().passed

    @property
    def failures(self) -> list[str]:
        """One sentence for each gate that failed, and for each question that got no thresholds."""
        return self.format_gate_failures() + self._describe_incomplete_questions()

    def to_params(self) -> dict[str, Any]:
        """Return the params that `out` writes: the new thresholds and their record. Raise where it would not."""
        failures = [format_gate_failure(gate) for gate in self._calibration.check_gates() if not gate.passed]
        failures += self._describe_incomplete_questions()
        if not self._has_all_questions:
            failures.append("Rows on a server do not show whether a question is missing. Pass params.")
        if failures:
            raise InputError(" ".join(failures))
        return self._calibration.build_params(self._load_all_questions())

    def to_dict(self) -> dict[str, Any]:
        """Return what `calibrate --json` prints."""
        written_path = self._output_path if self.passed else None
        return dict(json_output.serialize_calibration(self._calibration, self._gates, written_path))

    def build_blocks(self) -> list[Block]:
        outcome = f"Wrote {self._output_path}, with the model pinned." if self.passed else "Nothing was written."
        return build_calibration_blocks(self._calibration, self._gates) + ([outcome] if self._output_path else [])

    def _describe_incomplete_questions(self) -> list[str]:
        reason = "The labels do not bound both error rates of {}. Label more sessions, or raise a limit."
        return [reason.format(question.results.name) for question in self._calibration.questions if not question.dev]


@dataclass(frozen=True, repr=False)
class ComparisonResult(AnalysisResult):
    """What `compare_results` returns."""

    _comparison: Comparison | None
    _ranking: Ranking | None

    def to_dict(self) -> dict[str, Any]:
        """Return what `compare --json` prints."""
        if self._comparison:
            return dict(json_output.serialize_comparison(self._comparison, self._ranking))
        assert self._ranking
        return dict(json_output.serialize_ranking(self._ranking))

    def build_blocks(self) -> list[Block]:
        if self._comparison:
            return build_comparison_blocks(self._comparison, self._ranking)
        assert self._ranking
        return build_population_blocks(self._ranking.population) + build_ranking_blocks(self._ranking)


@public_function(AnalysisOptions)
def build_report(
    results: ResultsInput | None = None,
    *,
    labels: LabelPaths = None,
    kitaru_labels: bool | None = None,
    test: bool = False,
    by: str | None = None,
    min_pass_rate: float | None = None,
    min_coverage: float | None = None,
    max_false_pass: float | None = None,
    max_false_fail: float | None = None,
    **options: Unpack[AnalysisOptions],
) -> ReportResult:
    """Count the verdicts, measure their agreement with `labels`, and check the gates, as `kitaru-jev report` does."""
    if by is not None and not re.fullmatch(r"version|model|tool|day|week|metadata\..+", by):
        raise InputError(f"--by takes version, model, tool, day, week or metadata.KEY, not {by!r}.")
    limits, label_paths = (
        GateLimits(min_pass_rate, min_coverage, max_false_pass, max_false_fail),
        list_paths("labels", labels),
    )
    page_options, row_options = _split_options(options)
    source = RowSource.from_input(results, row_options)
    page = _PageWriter.from_options(page_options, source, *label_paths)
    questions = source.group(is_gate=limits.is_set, by=by)
    label_source = _load_labels(questions, source, label_paths, kitaru_labels, test)
    if not source.filters.get("question"):
        questions = select_reportable_results(questions, label_source)
    if label_source is None and limits.needs_labels:
        raise InputError(f"A gate on an error rate needs labels. Add --labels FILE.{_format_kitaru_hint(questions)}")
    if by in ("model", "tool") and not source.files:
        with KitaruServer(source.selection.server) as server:
            server.run(load_node_metadata(server, questions, by))
    if test:
        warn(TEST_SPLIT_WARNING)
    report = analyze_results(questions, label_source, limits, test, by, list_label_arguments(source, label_paths))
    if page:
        page.write(render_report_page(report, page.create_transcript_source()))
    show_command = format_show_command(source, {"labels": label_paths, "test": test, **page_options})
    return ReportResult(report.gates, report, show_command)


@public_function(RowOptions)
def calibrate_thresholds(
    results: ResultsInput | None = None,
    *,
    max_false_pass: float,
    max_false_fail: float,
    labels: LabelPaths = None,
    kitaru_labels: bool | None = None,
    test: bool = False,
    out: PathLike | None = None,
    **options: Unpack[RowOptions],
) -> CalibrationResult:
    """Choose thresholds whose error rates on `labels` stay within the limits, as `kitaru-jev calibrate` does."""
    limits, is_gate = ErrorLimits(max_false_pass, max_false_fail), bool(out or test)
    source, label_paths = RowSource.from_input(results, options), list_paths("labels", labels)
    check_output_path(out, *label_paths, *(file.path for file in source.files))
    if not (questions := source.group(is_gate)):
        raise NoRowsError("There are no rows to calibrate on.")
    if (label_source := _load_labels(questions, source, label_paths, kitaru_labels, test)) is None:
        hint = _format_kitaru_hint(questions)
        raise InputError(f"Calibration needs labels. Add --labels FILE; `kitaru-jev label` writes one.{hint}")
    calibration = calibrate_questions(questions, label_source, limits, test)
    if test:
        warn(TEST_SPLIT_WARNING)
    gates = calibration.check_gates() if is_gate else []

    def load_all_questions() -> list[QuestionResults]:
        if not source.filters.get("question"):
            return questions
        if not (all_questions := replace(source, filters={**source.filters, "question": None}).group()):
            raise InputError("--question with --out reads the results twice. Save them to a file.")
        return all_questions

    result = CalibrationResult(
        gates, calibration, Path(out) if out else None, source.has_all_questions, load_all_questions
    )
    if out and result.passed:
        save_params(Path(out), _restore_label_filters(result.to_params(), Path(out)))
        if source.files and "params" in source.filters and (rubric := questions[0].rubric):
            names = dict.fromkeys(row.name for file in source.files for row in file if row.name)
            if omitted := [name for name in names if name not in rubric.row_names]:
                warn(f"{out} omits the questions that --params lacks: {', '.join(omitted)}.")
    return result


@public_function(AnalysisOptions)
def compare_results(
    before: ResultsInput | None = None,
    after: ResultsInput | None = None,
    *others: ResultsInput,
    labels: LabelPaths = None,
    test: bool = False,
    after_params: ParamsInput | None = None,
    pair_by: str | None = None,
    max_broken: int | None = None,
    fail_on_regression: bool = False,
    **options: Unpack[AnalysisOptions],
) -> ComparisonResult:
    """Test the difference between two runs, or rank them on `labels`, as `kitaru-jev compare` does.

    Without `after`, `before` is an experiment run, or holds the rows of both `params` and `after_params`.
    """
    if pair_by is not None and not re.fullmatch(r"name|external_id|metadata\..+", pair_by):
        raise InputError(f"--pair-by takes name, external_id or metadata.KEY, not {pair_by!r}.")
    if max_broken is not None and max_broken < 0:
        raise InputError(f"--max-broken must be at least 0, not {max_broken}.")
    page_options, row_options = _split_options(options)
    label_paths = list_paths("labels", labels)
    inputs = [before] if after is None else [before, after]
    sources = [RowSource.from_input(results, row_options) for results in (*inputs, *others)]
    input_paths = (path for source in sources for path in source.input_paths)
    page = _PageWriter.from_options(page_options, sources[-1], after_params, *label_paths, *input_paths)
    is_gate = max_broken is not None or fail_on_regression
    if label_paths and (pair_by or sources[0].selection.experiment_run):
        raise InputError("--labels ranks runs on the same sessions. Leave out --pair-by and --experiment-run.")
    if test and (others or not label_paths):
        raise InputError("--test names the test split's changed sessions. Give two runs and --labels, or omit it.")
    if others and label_paths:
        if is_gate or after_params or page:
            raise InputError("Gates, --after-params and --html are for two runs. Leave them out, or give two files.")
        runs = [source.group() for source in sources]
        label_source = _load_run_labels(runs, sources, label_paths)
        return ComparisonResult([], None, _rank_runs(_name_runs(sources, None), runs, label_source))
    if is_gate and after_params is None and len(sources) == 2 and sources[0].is_same(sources[1]):
        raise InputError("Both runs are the same rows, so nothing could regress. Save each run to its own file.")
    runs = _group_two_runs(sources, after_params, pair_by)
    before_rows, after_rows = ([results for results in run if results.unit.is_one_per_session] for run in runs)
    per_finding = [results.name for results in runs[0] if not results.unit.is_one_per_session]
    if per_finding and not label_paths and "question" in sources[0].filters:
        raise InputError(f"--question {per_finding[0]} is asked of each finding. Name its metric, or add --labels.")
    ranking, test_ids = None, set[str]()
    if label_paths:
        label_source = _load_run_labels(runs, sources, label_paths, test)
        ranking = _rank_runs(_name_runs(sources, after_params), runs, label_source)
        if test:
            warn(TEST_SPLIT_WARNING)
        else:
            test_ids = find_test_sessions([*before_rows, *after_rows], label_source.splits)
    comparison = compare_runs(before_rows, after_rows, max_broken, fail_on_regression, pair_by, test_ids)
    if page:
        transcripts = page.create_transcript_source()
        page.write(render_comparison_page(comparison, before_rows, after_rows, pair_by, transcripts, ranking))
    return ComparisonResult(comparison.gates, comparison, ranking)


def _restore_label_filters(params: dict[str, Any], path: Path) -> dict[str, Any]:
    """Rows store no `label_filter`, so a kept record takes it from the same record in the file that it replaces."""
    with suppress(InputError, OSError):
        for name, record in load_rubric(path).params.calibration.items() if path.is_file() else ():
            if params["calibration"].get(name) == record.dump_explicit_fields():
                params["calibration"][name] = record.dump_with_filter()
    return params


def _split_options(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    row_options = dict(options)
    return {key: row_options.pop(key) for key in PageOptions.__optional_keys__ & options.keys()}, row_options


def _load_labels(
    questions: Sequence[QuestionResults],
    source: RowSource | None,
    labels: Sequence[PathLike],
    from_kitaru: bool | None,
    test: bool,
) -> LabelSource | None:
    """Read the labels files and, by default for rows on a server, the answers in Kitaru's investigations.

    Without `source`, the labels rank wordings, so those of every wording count.
    """
    names, answers = [results.name for results in questions], []
    if FINDINGS_MARKER_QUESTION not in names and not all(results.unit.is_one_per_session for results in questions):
        names.append(FINDINGS_MARKER_QUESTION)
    paths = {Path(path).resolve(): Path(path) for path in labels}.values()
    files = [LabelsFile.read(path, names) for path in paths]
    resolve_id = create_results_id_resolver(questions if files else ())
    for file in files:
        file.require_question_column()
        file.resolve_id = resolve_id
    if test:
        require_test_split(Splits.from_files(*files))
    if source and (from_kitaru is not None or not source.files):
        for results in questions:
            results.population.has_unread_answers = False
    if source and (not source.files if from_kitaru is None else from_kitaru):
        session_ids = {parse_uuid(case.session_id) for results in questions for case in results.cases}
        with KitaruServer(source.selection.server) as server:
            answers = server.run(read_review_answers(server, list(filter(None, session_ids)), names))
    if not (files or answers):
        return None
    label_source = LabelSource(files, answers, accepts_any_wording=source is None)
    if source:
        fetch_digests(label_source, questions, source)
        _fetch_deselected_ids(label_source, questions, source)
        require_confirmed_wordings(label_source, questions, source)
    return label_source


def _format_kitaru_hint(questions: Sequence[QuestionResults]) -> str:
    has_unread_answers = any(results.population.has_unread_answers for results in questions)
    return " For answers given in Kitaru's dashboard, add --kitaru-labels." if has_unread_answers else ""


def _fetch_deselected_ids(label_source: LabelSource, questions: Sequence[QuestionResults], source: RowSource) -> None:
    """Record the labelled sessions that exist on the server, but that `--agent`, `--since` or `--until` excluded.

    The other filters deselect nothing, because they may select by verdict.
    """
    selection = source.selection
    if source.files or selection.ids or selection.tag or selection.cohort or selection.experiment_run:
        return
    if session_ids := sorted(filter(None, map(parse_uuid, label_source.list_missing_ids(questions)))):
        with KitaruServer(selection.server) as server:
            # Every question shares one population.
            questions[0].population.deselected.update(map(str, server.run(server.list_existing_ids(session_ids))))


def _group_two_runs(
    sources: Sequence[RowSource], after_params: ParamsInput | None, pair_by: str | None
) -> list[list[QuestionResults]]:
    before, after = sources[0], sources[-1]
    if len(sources) == 1 and before.selection.experiment_run is not None:
        if after_params or pair_by:
            raise InputError("An experiment run pairs its own rows. Leave out --after-params and --pair-by.")
        rows, row_filter = before.server_rows, before.build_filter()
        assert isinstance(rows, ExperimentRows)
        return [rows.group_baselines(row_filter), rows.group(row_filter, counts_missing=False)]
    if len(sources) != 2:
        if after_params is None or "params" not in before.filters:
            raise InputError(
                "Give two results files, or --experiment-run ID, or a selection with --params and --after-params. "
                "To rank more than two files, add --labels FILE."
            )
        before = after = replace(before, files=[file for source in sources for file in source.files])
    before_results = before.group(pair_by=pair_by)
    if after_params is not None:
        after = replace(after, filters={**after.filters, "params": after_params})
    return [before_results, after.group(pair_by=pair_by)]


def _name_runs(sources: Sequence[RowSource], after_params: ParamsInput | None) -> list[str]:
    """Name each run by its params file if the runs differ in params, or else by its results file."""
    names: list[object] = [source.files[0].path if source.has_named_file else None for source in sources]
    if after_params is not None:
        names = [sources[0].filters.get("params", names[0]), after_params]
    return [str(name) if isinstance(name, str | Path) else f"run {number}" for number, name in enumerate(names, 1)]


def _rank_runs(names: Sequence[str], runs: Sequence[list[QuestionResults]], label_source: LabelSource) -> Ranking:
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"{repeated[0]} is given twice. Give each run once.")
    return rank_wordings(dict(zip(names, runs, strict=True)), label_source)


def _load_run_labels(
    runs: Sequence[list[QuestionResults]], sources: Sequence[RowSource], labels: Sequence[PathLike], test: bool = False
) -> LabelSource:
    questions = {results.name: results for run in runs for results in run}
    label_source = _load_labels(list(questions.values()), None, labels, from_kitaru=False, test=test)
    assert label_source is not None
    for index, run in enumerate(runs):
        fetch_digests(label_source, run, sources[min(index, len(sources) - 1)])
    return label_source
